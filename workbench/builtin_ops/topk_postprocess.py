"""`topk_postprocess`: its cases and config spaces. Engines do this in torch, so torch is its only peer."""

from typing import Any

import torch

import serving_kernels as sk
from serving_kernels.moe import postprocess
from serving_kernels.moe.postprocess import cuda_impl, reference, triton_impl

from ..declaring import grid, op
from ._moe import counts_load, is_map_and_mask, map_and_mask, post_process
from ._producers import router


def inputs(
    tokens: int,
    post: str = "map+mask",
    experts: int = 256,
    top_k: int = 8,
    dtype: torch.dtype = torch.float32,
    absent: bool = False,
) -> dict[str, Any]:
    weights, ids = torch.rand(tokens, experts).topk(top_k)
    if absent:
        ids.view(-1)[::3] = -1
    return {"weights": weights.to(dtype), "ids": ids.int(), "post": post_process(post, tokens, experts)}


def eager(weights: torch.Tensor, ids: torch.Tensor, post: sk.PostProcess) -> sk.Routing:
    if post.to_physical is None or post.live_tokens is None or not is_map_and_mask(post):
        return reference.topk_postprocess(weights, ids, post)
    return sk.Routing(*map_and_mask(weights.float(), ids, post.to_physical, post.live_tokens, post.load), ids)


topk_postprocess = op(
    inputs=inputs,
    writes=["post.load"],
    cases=grid(post=["map+mask", "map+mask+count"], tokens=[1, 64, 512, 4096, 16384]),
    checks=[
        {"tokens": 0, "post": "all"},
        {"tokens": 37, "post": "all", "experts": 6, "top_k": 3, "absent": True, "dtype": torch.bfloat16},
        {"tokens": 5, "post": "none", "experts": 40, "top_k": 32, "absent": True, "dtype": torch.float16},
        {"tokens": 5, "top_k": 1, "absent": True},
    ],
    eager=eager,
    cache="warm",
    producer=router,
    contiguous="rows",
    table_case=postprocess.table_case,
)(reference.topk_postprocess)


@topk_postprocess.impl
def auto(weights: torch.Tensor, ids: torch.Tensor, post: sk.PostProcess) -> sk.Routing:
    return sk.topk_postprocess(weights, ids, post)


topk_postprocess.impl(
    triton_impl.topk_postprocess,
    name="triton",
    ROWS=[4, 16, 32, 64, 128],
    num_warps=[1, 4, 8],
    PDL=[True, False],
    where=lambda ROWS, num_warps: 4 * num_warps <= ROWS <= 16 * num_warps,
)
topk_postprocess.impl(
    cuda_impl.topk_postprocess,
    name="cuda",
    THREADS=[64, 128, 256, 512, 1024],
    BLOCKS=[1, 8],
    TALLY=[True, False],
    where=lambda TALLY, post: TALLY or counts_load(post),
)

"""`topk_route`: its cases, config spaces and peers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe import route
from serving_kernels.moe.postprocess.reference import topk_postprocess
from serving_kernels.moe.route import Rule, cuda_impl, reference, triton_impl

from ..declaring import Unsupported, compiled_afresh, grid, op
from ..model_shapes import RouterName, router_named
from ._moe import counts_load, is_map_and_mask, map_and_mask, popularity, post_process
from ._near_ties import compare_routings
from ._producers import gate_product

_SIZES = [1, 64, 512, 4096, 16384]


def inputs(
    tokens: int,
    model: RouterName = "deepseek-v3",
    post: str = "none",
    dtype: torch.dtype = torch.float32,
    values: str = "normal",
) -> dict[str, Any]:
    experts, biased, rule = router_named(model)
    logits, bias = torch.randn(tokens, experts), 0.1 * torch.randn(experts)
    if values == "tied":
        logits, bias = logits.round(), torch.zeros(experts)
    elif values == "non-finite":
        logits[0::4], logits[1::4], logits[2::4, 1], logits[3::4, ::3] = (math.nan, -math.inf, math.inf, math.nan)
    elif values == "negative bias":
        bias -= 3
    elif values == "skewed":
        logits, bias = logits + popularity(experts), 0.1 * bias
    elif values != "normal":
        raise ValueError(
            f"values is {values!r} but must be 'normal', 'skewed', 'tied', 'non-finite' or 'negative bias'"
        )
    return {
        "logits": logits.to(dtype),
        "bias": bias if biased else None,
        "rule": rule,
        "post": post_process(post, tokens, experts),
    }


def eager(logits: Tensor, bias: Tensor | None, rule: Rule, post: sk.PostProcess) -> sk.Routing:
    """Route as a model's own code does: with `torch.topk`, and without handling ties or NaN."""
    z = logits.float()
    scores = (
        z.softmax(-1)
        if rule.scoring == "softmax"
        else z.sigmoid()
        if rule.scoring == "sigmoid"
        else F.softplus(z).sqrt()
    )
    keys = scores if bias is None else scores + bias
    if rule.groups > 1:
        members = keys.unflatten(1, (rule.groups, -1))
        best = members.topk(1 if bias is None else 2).values.sum(2).topk(rule.top_groups).indices
        dropped = torch.ones_like(members[:, :, 0], dtype=torch.bool).scatter(1, best, False)
        keys = members.masked_fill(dropped[:, :, None], -math.inf).flatten(1)
    ids = keys.topk(rule.top_k).indices
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return _finish(weights * rule.scale if rule.scale != 1 else weights, ids.int(), post, map_and_mask)


def _finish(
    weights: Tensor, ids: Tensor, post: sk.PostProcess, tail: Callable[..., tuple[Tensor, Tensor]]
) -> sk.Routing:
    if is_map_and_mask(post):
        return sk.Routing(*tail(weights, ids, post.to_physical, post.live_tokens, post.load), ids)
    return sk.Routing(weights, ids, ids) if post.to_physical is None else topk_postprocess(weights, ids, post)


def nbytes(logits: Tensor, bias: Tensor | None, rule: Rule, post: sk.PostProcess) -> int:
    """The logits and the bias are read, and a weight and an id are written for each slot."""
    return logits.nbytes + (0 if bias is None else bias.nbytes) + len(logits) * (rule.top_k + post.shared_experts) * 8


topk_route = op(
    inputs=inputs,
    writes=["post.load"],
    cases=grid(model=["deepseek-v3", "kimi-k2", "qwen3", "qwen3-next"], tokens=_SIZES)
    + grid(post="map+mask", tokens=_SIZES)
    + grid(post="map+mask+count", values="skewed", tokens=_SIZES),  # the worst case for contention on the load counters
    checks=[
        {"tokens": 0},
        *grid(tokens=5, model=["deepseek-v3", "qwen3"], values=["tied", "non-finite"]),
        {"tokens": 3, "values": "negative bias"},
        {"tokens": 5, "model": "mixtral", "post": "all", "dtype": torch.bfloat16},
        {"tokens": 3, "model": "deepseek-v2", "dtype": torch.float16},
    ],
    compare=compare_routings,
    nbytes=nbytes,
    eager=eager,
    cache="warm",  # the gate's matrix product has just written the logits
    producer=gate_product,
    contiguous="rows",
    table_case=route.table_case,
)(reference.topk_route)


@topk_route.impl
def auto(logits: Tensor, bias: Tensor | None, rule: Rule, post: sk.PostProcess) -> sk.Routing:
    return sk.topk_route(logits, bias=bias, post=post, **rule._asdict())


def _worth_trying(tokens: int, model: str, post: str, WARPS: int, BLOCKS: int, TALLY: bool, LANES: int) -> bool:
    if not (TALLY or counts_load(post)):
        return False
    # Every block adds to every counter. With more blocks, the time varies by a quarter with the counters' address.
    if counts_load(post) and tokens > 2048 and BLOCKS > 2:
        return False
    if LANES == 32:
        return WARPS * BLOCKS in (32, 64)  # a multiprocessor holds up to 64 warps
    # Sub-warps need more registers, so fewer warps fit, and they pay off only once the GPU is full.
    experts, biased, rule = router_named(model)
    fits = WARPS * BLOCKS in (16, 32, 64) and 2 <= WARPS <= cuda_impl.max_warps(experts, rule.groups, LANES)
    return fits and tokens > 2048 and cuda_impl.supports_subwarp(experts, rule, biased)


topk_route.impl(
    triton_impl.topk_route,
    name="triton",
    ROWS=[1, 2, 4, 8],
    num_warps=[1, 2, 4],
    PDL=[True, False],
    where=lambda ROWS, num_warps: num_warps <= ROWS <= 4 * num_warps,
)
topk_route.impl(
    cuda_impl.topk_route,
    name="cuda",
    WARPS=[1, 2, 4, 8, 16, 32],
    BLOCKS=[1, 2, 4, 8, 16, 32],
    TALLY=[True, False],
    PDL=[True, False],
    LANES=[32, 8],
    where=_worth_trying,
)


@functools.cache
def _compiled_tail(shape: torch.Size, counts: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    return compiled_afresh(map_and_mask)


@topk_route.peer(requires="sgl_kernel")
def sgl_kernel(logits: Tensor, bias: Tensor | None, rule: Rule, post: sk.PostProcess) -> sk.Routing:
    import sgl_kernel

    tokens, experts = logits.shape
    if rule.scoring == "softmax" and rule.groups == 1 and rule.scale == 1:
        weights = logits.new_empty((tokens, rule.top_k), dtype=torch.float32)
        ids = logits.new_empty((tokens, rule.top_k), dtype=torch.int32)
        sgl_kernel.topk_softmax(weights, ids, logits, rule.renormalize)
    elif rule.scoring == "sigmoid" and rule.groups > 1 and hasattr(sgl_kernel, "moe_fused_gate"):
        weights, ids = sgl_kernel.moe_fused_gate(
            logits, bias, rule.groups, rule.top_groups, rule.top_k, 0, rule.scale, True
        )
    elif rule.scoring == "sigmoid" and experts == 384 and hasattr(sgl_kernel, "kimi_k2_moe_fused_gate"):
        weights, ids = sgl_kernel.kimi_k2_moe_fused_gate(logits, bias, rule.top_k, rule.renormalize, rule.scale, True)
    else:
        raise Unsupported("it has no kernel for this model")
    return _finish(weights, ids, post, _compiled_tail(ids.shape, post.load is not None))


@topk_route.peer(name="sglang triton", requires="sglang.kernels.ops.moe.moe_fused_gate")
def sglang_triton(logits: Tensor, bias: Tensor | None, rule: Rule, post: sk.PostProcess) -> sk.Routing:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    if bias is None and rule.groups > 1:
        raise Unsupported("it ranks groups by their top two, which needs a bias")
    weights, ids = moe_fused_gate(
        logits, bias, rule.top_k, rule.scoring, renormalize=rule.renormalize, routed_scaling_factor=rule.scale,
        apply_routed_scaling_factor_on_output=True, num_expert_group=rule.groups, topk_group=rule.top_groups,
    )  # fmt: skip
    return _finish(weights, ids, post, _compiled_tail(ids.shape, post.load is not None))

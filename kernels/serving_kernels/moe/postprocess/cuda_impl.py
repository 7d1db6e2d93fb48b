"""`topk_postprocess` in CUDA C++: the launcher of postprocess.cu, and what finish.cuh needs from any launcher."""

from typing import Any

import torch

from ...runtime.cuda import Defines, element_type, multiprocessors, shipped_kernel
from ...runtime.sizes import cdiv
from ._steps import steps_of
from ._types import PostProcess, Routing, empty_routing

_KERNEL = shipped_kernel("moe/postprocess/postprocess.cu", "postprocess")

# 8 KB of shared memory. More counters than this are spread thinly enough to be added to directly.
_MOST_TALLIED = 2048


def post_arguments(post: PostProcess, out: Routing, threads: int, tally: bool) -> tuple[tuple[Any, ...], Defines]:
    """The values of POST_PARAMETERS, and the macros of finish.cuh."""
    steps = steps_of(post, out.logical_ids.shape[1])
    defines: Defines = {
        "TOP_K": steps.top_k,
        "MAPPED_EXPERTS": steps.mapped_experts,
        "REPLICAS": steps.replicas,
        "MAP_STRIDE": steps.map_stride,
        "COUNTED_EXPERTS": steps.counted_experts,
        "SHARED": steps.shared,
        "FIRST_SHARED": steps.first_shared,
        "EXPERTS_PER_RANK": steps.experts_per_rank,
        "MASKED": steps.masked,
        "MAP_TYPE": element_type(post.to_physical),
        "REPLICAS_TYPE": element_type(post.replica_counts),
        "LOAD_TYPE": element_type(post.load),
        "LIVE_TYPE": element_type(post.live_tokens),
        "TALLY": tally and 0 < steps.counted_experts <= _MOST_TALLIED,
        "THREADS": threads,
    }
    return (*out, post.to_physical, post.replica_counts, post.load, post.live_tokens, post.shared_weight), defines


def topk_postprocess(
    weights: torch.Tensor,
    ids: torch.Tensor,
    post: PostProcess,
    *,
    THREADS: int = 256,
    BLOCKS: int = 4,
    TALLY: bool = True,
    PDL: bool = True,
) -> Routing:
    """`BLOCKS` is the most blocks for each multiprocessor."""
    tokens, top_k = ids.shape
    out = empty_routing(ids, top_k, post)
    if tokens:
        threads = max(THREADS, 32)
        arguments, defines = post_arguments(post, out, threads, TALLY)
        _KERNEL.launch(
            min(cdiv(tokens, threads // top_k), BLOCKS * multiprocessors(ids.device)), threads,
            weights, ids, weights.stride(0), ids.stride(0), tokens, *arguments,
            defines=defines | {"WEIGHT": weights.dtype, "ID": ids.dtype}, dependent=PDL,
        )  # fmt: skip
    return out

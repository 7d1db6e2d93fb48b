"""`topk_postprocess` in CUDA C++: the launcher of postprocess.cu, and the arguments and macros of finish.cuh."""

from typing import Any

import torch

from ...runtime.cuda import Defines, element_type, multiprocessors, shipped_kernel
from ...runtime.sizes import cdiv
from ._types import PostProcess, Routing, empty_routing, steps_of

_KERNEL = shipped_kernel("moe/postprocess/postprocess.cu", "postprocess")

# This many bins take 8 KB of shared memory. With more counters, contention is low enough to update them directly.
_MAX_HISTOGRAM_BINS = 2048


def post_arguments(post: PostProcess, out: Routing, threads: int, histogram: bool) -> tuple[tuple[Any, ...], Defines]:
    """The values of POST_PARAMETERS, and the macros of finish.cuh."""
    steps = steps_of(post, out.logical_ids.shape[1])
    defines: Defines = {
        **{name.upper(): value for name, value in steps._asdict().items()},
        "MAP_TYPE": element_type(post.to_physical),
        "REPLICAS_TYPE": element_type(post.replica_counts),
        "LOAD_TYPE": element_type(post.load),
        "LIVE_TYPE": element_type(post.live_tokens),
        "TALLY": histogram and 0 < steps.counted_experts <= _MAX_HISTOGRAM_BINS,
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
    """`BLOCKS` caps the blocks per SM. `TALLY` counts expert load in a shared-memory histogram first."""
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

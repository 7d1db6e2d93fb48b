"""`sum_reduce` in Triton: one program for each block of a token's columns."""

import torch
import triton
import triton.language as tl

from ...runtime.sizes import cdiv
from ...runtime.triton import await_previous_kernel, launch_options

_MAX_SLOTS_UNROLLED = tl.constexpr(16)


@triton.jit
def _sum_reduce(
    x, out, token_stride, slot_stride, out_stride, scale,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # The grid is 1-D, because a second axis is limited to 65535.
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    slot = x + token * token_stride + columns
    await_previous_kernel(PDL)

    total = tl.zeros([BLOCK], tl.float32)
    for _ in tl.range(TOP_K, loop_unroll_factor=max(1, min(TOP_K, _MAX_SLOTS_UNROLLED))):
        total += tl.load(slot, inside, eviction_policy=EVICT).to(tl.float32)
        slot += slot_stride
    tl.store(out + token * out_stride + columns, total * scale, inside)


def sum_reduce(
    x: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    *,
    BLOCK: int = 1024,
    num_warps: int = 4,
    STREAM: bool = False,
    PDL: bool = True,
) -> None:
    tokens, top_k, hidden = x.shape
    if out.numel():
        _sum_reduce[(tokens * cdiv(hidden, BLOCK),)](
            x, out, x.stride(0), x.stride(1), out.stride(0), scale,
            top_k, hidden, BLOCK, "evict_first" if STREAM else "",
            num_warps=num_warps, **launch_options(PDL, x.device),
        )  # fmt: skip

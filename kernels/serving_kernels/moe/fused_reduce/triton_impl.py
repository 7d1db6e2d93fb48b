"""The fused reduce in Triton: one program for each block of a token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import cdiv
from ...runtime.triton import await_previous_kernel, launch_options

_MAX_SLOTS_UNROLLED = tl.constexpr(16)


@triton.jit(do_not_specialize=["x_rows"], do_not_specialize_on_alignment=["weights", "ids", "rows"])
def _fused_reduce(
    x, out, weights, ids, rows, shared,
    x_stride, slot_stride, out_stride, weights_stride, ids_stride, rows_stride, shared_stride, x_rows, scale,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    await_previous_kernel(PDL)

    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.range(TOP_K, loop_unroll_factor=max(1, min(TOP_K, _MAX_SLOTS_UNROLLED))):
        present = inside
        if ids is not None:
            present &= tl.load(ids + token * ids_stride + slot) >= 0
        if rows is None:
            start = x + token * x_stride + tl.cast(slot, tl.int64) * slot_stride
        else:
            row = tl.load(rows + token * rows_stride + slot).to(tl.int64)
            present &= (row >= 0) & (row < x_rows)
            start = x + row * x_stride
        term = tl.load(start + columns, present, other=0.0, eviction_policy=EVICT).to(tl.float32)
        if weights is not None:
            # An absent slot's weight may be NaN too.
            term *= tl.where(present, tl.load(weights + token * weights_stride + slot).to(tl.float32), 0.0)
        total += term
    total *= scale
    if shared is not None:
        total += tl.load(shared + token * shared_stride + columns, inside, eviction_policy=EVICT).to(tl.float32)
    tl.store(out + token * out_stride + columns, total, inside)


def fused_reduce(
    x: Tensor,
    out: Tensor,
    scale: float,
    weights: Tensor | None,
    ids: Tensor | None,
    rows: Tensor | None,
    shared: Tensor | None,
    *,
    BLOCK: int = 1024,
    num_warps: int = 4,
    STREAM: bool = False,
    PDL: bool = True,
) -> None:
    (tokens, hidden), optional = out.shape, (weights, ids, rows, shared)
    # No fused multiply-add: products and sums are rounded separately, as in the reference.
    options = launch_options(PDL, x.device) | {"enable_fp_fusion": False}
    if out.numel():
        _fused_reduce[(tokens * cdiv(hidden, BLOCK),)](
            x, out, *optional, x.stride(0), x.stride(1), out.stride(0),
            *(0 if tensor is None else tensor.stride(0) for tensor in optional), x.shape[0], scale,
            (x if rows is None else rows).shape[1], hidden, BLOCK, "evict_first" if STREAM else "",
            num_warps=num_warps, **options,
        )  # fmt: skip

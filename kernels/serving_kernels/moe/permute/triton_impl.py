"""`permute` in Triton: the counting sort, and then a copy that reads each token once."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import cdiv, next_power_of_2
from ...runtime.triton import await_previous_kernel, launch_options
from ..align.sort_kernels import count_runs, place_tile, program_range, sum_histograms
from ._types import Permutation, empty_permutation

_SORT_TILE, _SORT_PROGRAMS, _SORT_WARPS = 128, 128, 4
_MAX_SLOTS_PER_TILE = 8


@triton.jit(do_not_specialize=["count", "run"])
def _find_rows(ids, stride, count, run, table, SHAPE: tl.constexpr, offsets, rows, PDL: tl.constexpr):
    first, end = program_range(count, run)
    await_previous_kernel(PDL)
    starts, totals, _, cursors = sum_histograms(table, SHAPE)
    for start in range(first, end, SHAPE.tile):
        slots = start + tl.arange(0, SHAPE.tile)
        _experts, dest, cursors = place_tile(ids, stride, slots, end, cursors, SHAPE)
        tl.store(rows + slots, dest, slots < end)
    if tl.program_id(0) == 0:
        bins = tl.arange(0, SHAPE.bins)
        tl.store(offsets, 0)
        tl.store(offsets + 1 + bins, starts + totals, bins < SHAPE.experts)


@triton.jit
def _copy_rows(
    hidden, stride, rows, out,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_previous_kernel(PDL)
    values = tl.load(hidden + token * stride + columns, columns < WIDTH)
    for first in range(0, TOP_K, SLOTS):
        slots = first + tl.arange(0, SLOTS)[:, None]
        targets = tl.load(rows + token * TOP_K + slots, slots < TOP_K, other=-1).to(tl.int64)
        tl.store(out + targets * WIDTH + columns, values, (targets >= 0) & (columns < WIDTH))


def permute(
    hidden: Tensor, ids: Tensor, num_experts: int, *, BLOCK: int = 1024, num_warps: int = 4, PDL: bool = True
) -> Permutation:
    out, options = empty_permutation(hidden, ids, num_experts), launch_options(PDL, ids.device)
    grid, arguments = count_runs(ids, num_experts, 1, _SORT_TILE, _SORT_PROGRAMS, _SORT_WARPS, PDL)
    _find_rows[grid](*arguments, out.offsets, out.rows, num_warps=_SORT_WARPS, **options)
    if out.hidden.numel():
        (tokens, width), top_k = hidden.shape, ids.shape[1]
        _copy_rows[(tokens * cdiv(width, BLOCK),)](
            hidden, hidden.stride(0), out.rows, out.hidden,
            top_k, width, min(next_power_of_2(top_k), _MAX_SLOTS_PER_TILE), BLOCK,
            num_warps=num_warps, **options,
        )  # fmt: skip
    return out

"""`align_blocks` in Triton: the counting sort, and then the padding around it."""

import torch
import triton
import triton.language as tl

from ...runtime.triton import await_previous_kernel, launch_options
from ._types import Alignment, empty_alignment
from .sort_kernels import count_runs, place_tile, program_range, sum_histograms

_FILL_TILE = tl.constexpr(1024)


@triton.jit
def _fill(out, first, end, value):
    """Fill `out[first:end]` with `value`, with the work divided among all programs."""
    for start in range(first + tl.program_id(0) * _FILL_TILE, end, tl.num_programs(0) * _FILL_TILE):
        dest = start + tl.arange(0, _FILL_TILE)
        tl.store(out + dest, value, dest < end)


@triton.jit(do_not_specialize=["count", "run", "blocks"])
def _align(
    ids, stride, count, run, table, SHAPE: tl.constexpr, sorted_slots, block_experts, padded_count, blocks,
    PDL: tl.constexpr,
):  # fmt: skip
    first, end = program_range(count, run)
    await_previous_kernel(PDL)
    starts, totals, padded, cursors = sum_histograms(table, SHAPE)
    for start in range(first, end, SHAPE.tile):
        slots = start + tl.arange(0, SHAPE.tile)
        experts, dest, cursors = place_tile(ids, stride, slots, end, cursors, SHAPE)
        tl.store(sorted_slots + dest, slots, dest >= 0)
        tl.store(block_experts + dest // SHAPE.block_size, experts, (dest >= 0) & (dest % SHAPE.block_size == 0))

    for offset in range(tl.program_id(0), SHAPE.block_size - 1, tl.num_programs(0)):
        tl.store(sorted_slots + starts + totals + offset, count, totals + offset < padded)
    used = tl.sum(padded, 0)
    _fill(sorted_slots, used, blocks * SHAPE.block_size, count)
    _fill(block_experts, used // SHAPE.block_size, blocks, -1)
    tl.store(padded_count, used, tl.program_id(0) == 0)


def align_blocks(
    ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    *,
    TILE: int = 128,
    PROGRAMS: int = 128,
    num_warps: int = 4,
    PDL: bool = True,
) -> Alignment:
    """`PROGRAMS` is the maximum number of programs in the grid."""
    out = empty_alignment(ids, num_experts, block_size)
    grid, arguments = count_runs(ids, num_experts, block_size, TILE, PROGRAMS, num_warps, PDL)
    _align[grid](*arguments, *out, len(out.block_experts), num_warps=num_warps, **launch_options(PDL, ids.device))
    return out

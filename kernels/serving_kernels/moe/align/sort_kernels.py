"""A stable counting sort of slots by expert, in Triton. Each program owns a run of consecutive slots.

The first launch writes a table with a histogram of each run's experts. In the second, each program sums that table to
find where its own slots go, and then places them one tile at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.sizes import cdiv, next_power_of_2
from ...runtime.triton import await_previous_kernel, launch_options

_TABLE_TILE = tl.constexpr(4096)


class Shape(NamedTuple):
    top_k: int
    experts: int
    bins: int  # experts, rounded up to a power of two
    block_size: int
    tile: int


@triton.jit
def _load_experts(ids, stride, slots, end, SHAPE: tl.constexpr):
    """Each slot's expert, and whether it has one. A slot that has none is given expert 0."""
    given = tl.load(ids + (slots // SHAPE.top_k).to(tl.int64) * stride + slots % SHAPE.top_k, slots < end, other=-1)
    kept = (given >= 0) & (given < SHAPE.experts)
    return tl.where(kept, given, 0).to(tl.int32), kept


@triton.jit
def program_range(count, run):
    first = tl.program_id(0) * run
    return first, tl.minimum(first + run, count)


@triton.jit(do_not_specialize=["count", "run"])
def _count_runs(ids, stride, count, run, table, SHAPE: tl.constexpr, PDL: tl.constexpr):
    first, end = program_range(count, run)
    bins = tl.arange(0, SHAPE.bins)
    await_previous_kernel(PDL)
    counts = tl.zeros_like(bins)
    for start in range(first, end, SHAPE.tile):
        experts, kept = _load_experts(ids, stride, start + tl.arange(0, SHAPE.tile), end, SHAPE)
        counts += tl.histogram(experts, SHAPE.bins, kept)
    tl.store(table + tl.program_id(0) * SHAPE.bins + bins, counts)


def count_runs(
    ids: torch.Tensor, num_experts: int, block_size: int, tile: int, max_programs: int, num_warps: int, dependent: bool
) -> tuple[tuple[int], tuple[Any, ...]]:
    """Launches the first pass, and returns the grid and the leading arguments of the second."""
    count = ids.numel()
    run = tile * max(1, cdiv(count, tile * max_programs))
    # Programs that get no slots still take their share of the padding.
    programs = max(1, cdiv(count, run), min(max_programs, count, block_size // 4))
    shape = Shape(max(1, ids.shape[1]), num_experts, max(32, next_power_of_2(num_experts)), block_size, tile)
    arguments = (ids, ids.stride(0), count, run, ids.new_empty((programs, shape.bins), dtype=torch.int32), shape)
    _count_runs[(programs,)](*arguments, num_warps=num_warps, **launch_options(dependent, ids.device))
    return (programs,), arguments


@triton.jit
def sum_histograms(table, SHAPE: tl.constexpr):
    """For each expert: its start, its count, its padded count, and the position of this program's first slot."""
    BINS: tl.constexpr = SHAPE.bins
    RUNS: tl.constexpr = _TABLE_TILE // BINS
    totals = tl.zeros([RUNS, BINS], tl.int32)
    before = tl.zeros([RUNS, BINS], tl.int32)
    for start in range(0, tl.num_programs(0), RUNS):
        runs = start + tl.arange(0, RUNS)[:, None]
        counts = tl.load(table + runs * BINS + tl.arange(0, BINS), runs < tl.num_programs(0), other=0)
        totals += counts
        before += tl.where(runs < tl.program_id(0), counts, 0)
    total = tl.sum(totals, 0)
    padded = (total + SHAPE.block_size - 1) // SHAPE.block_size * SHAPE.block_size
    starts = tl.cumsum(padded, 0) - padded
    return starts, total, padded, starts + tl.sum(before, 0)


@triton.jit
def place_tile(ids, stride, slots, end, cursors, SHAPE: tl.constexpr):
    """Return the slots' experts, their positions (-1 if dropped), and each expert's next free position."""
    experts, kept = _load_experts(ids, stride, slots, end, SHAPE)
    earlier_same = (tl.where(kept, experts, -1)[:, None] == experts[None, :]) & (slots[:, None] < slots[None, :])
    positions = tl.gather(cursors, experts, 0) + tl.sum(earlier_same.to(tl.int32), 0)
    return experts, tl.where(kept, positions, -1), cursors + tl.histogram(experts, SHAPE.bins, kept)

"""The kernels of `fused_experts`, in the order in which they run. Each buffer between them has one row per slot."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.triton import await_previous_kernel
from .product_kernels import multiply
from .value_kernels import SCALE_BLOCK, activate, store_rows

# Neighbouring programs take this many blocks of slots for each tile of weights, so that both are reused from L2.
_GROUP = tl.constexpr(8)


class Slots(NamedTuple):
    top_k: int
    experts: int


@triton.jit(do_not_specialize=["tokens"])
def quantize_hidden(hidden, stride, tokens, out, scales, WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr):
    TILES: tl.constexpr = (WIDTH + SCALE_BLOCK - 1) // SCALE_BLOCK
    rows, tile = tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS), tl.program_id(0) % TILES
    columns = tile * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :]
    await_previous_kernel(PDL)
    values = tl.load(
        hidden + rows.to(tl.int64)[:, None] * stride + columns, (rows < tokens)[:, None] & (columns < WIDTH)
    )
    store_rows(out, scales, values, rows, rows < tokens, tile, WIDTH, SCALE_BLOCK)


@triton.jit
def _find_work(ids, ids_stride, sorted_slots, count, S: tl.constexpr, P: tl.constexpr, SHORT: tl.constexpr):
    """Return this program's expert (-1 if it has none), block and first tile, and whether `SHORT` holds its slots.

    With `sorted_slots`, `ids` holds the expert of each of its blocks. Without, every slot is a block of its own.
    """
    TILES: tl.constexpr = (P.outputs + P.block_n * P.tiles - 1) // (P.block_n * P.tiles)
    program, is_short = tl.program_id(0), False
    block, tile = tl.swizzle2d(program // TILES, program % TILES, tl.num_programs(0) // TILES, TILES, _GROUP)
    if sorted_slots is None:
        given = tl.load(ids + (block // S.top_k).to(tl.int64) * ids_stride + block % S.top_k)
        expert = tl.where((given >= 0) & (given < S.experts), given, -1).to(tl.int32)
    else:
        expert = tl.load(ids + block)
        if SHORT.block_m < P.block_m:  # a block's padding comes last
            is_short = tl.load(sorted_slots + block * P.block_m + SHORT.block_m) >= count
    return expert, block, tile * P.tiles, is_short


@triton.jit
def _slots_of(block, sorted_slots, count, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """The first `ROWS` slots of a block. Those that are not real are `count`."""
    lanes = tl.arange(0, ROWS)
    if sorted_slots is None:
        slots = tl.where(lanes == 0, block, count)
    else:
        slots = tl.load(sorted_slots + block * BLOCK + lanes)
    return slots


@triton.jit
def _gate_up_tile(
    x, stride, x_scales, matrix, out, out_scales, expert, slots, count, tile,
    S: tl.constexpr, P: tl.constexpr, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    split, present = tl.program_id(1) if P.splits > 1 else 0, slots < count
    gate, up = multiply(x, stride, x_scales, slots // S.top_k, present, matrix, expert, tile, split, P)
    if P.splits > 1:
        store_rows(out, None, gate, 2 * split * count + slots, present, tile, P.outputs, P.block_n)
        store_rows(out, None, up, (2 * split + 1) * count + slots, present, tile, P.outputs, P.block_n)
    else:
        values = activate(gate, up, ACTIVATION).to(DTYPE)
        store_rows(out, out_scales, values, slots, present, tile, P.outputs, P.block_n)


@triton.jit(do_not_specialize=["count"])
def gate_up_product(
    x, stride, x_scales, matrix, out, out_scales, ids, ids_stride, sorted_slots, count, S: tl.constexpr,
    P: tl.constexpr, SHORT: tl.constexpr, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write the activated values, or with several splits their partial sums [splits, gate and up, slots, outputs].

    `SHORT` is the product for a block that is mostly padding, as an expert's last one often is.
    """
    await_previous_kernel(PDL)
    expert, block, tile, is_short = _find_work(ids, ids_stride, sorted_slots, count, S, P, SHORT)
    if expert >= 0:
        if SHORT.block_m < P.block_m and is_short:
            few = _slots_of(block, sorted_slots, count, P.block_m, SHORT.block_m)
            _gate_up_tile(
                x, stride, x_scales, matrix, out, out_scales, expert, few, count, tile, S, SHORT, ACTIVATION, DTYPE
            )
        else:
            slots = _slots_of(block, sorted_slots, count, P.block_m, P.block_m)
            _gate_up_tile(
                x, stride, x_scales, matrix, out, out_scales, expert, slots, count, tile, S, P, ACTIVATION, DTYPE
            )


@triton.jit(do_not_specialize=["count"])
def activate_splits(
    partial, count, out, scales,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Add the partial sums in order. An absent slot's are garbage, and so is its result, which nothing reads."""
    slots, tile = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1)
    columns = tile * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :]
    first, plane = partial + slots.to(tl.int64)[:, None] * WIDTH + columns, count.to(tl.int64) * WIDTH
    await_previous_kernel(PDL)
    gate = tl.zeros([1, SCALE_BLOCK], tl.float32)
    up = tl.zeros_like(gate)
    for split in tl.static_range(SPLITS):
        gate += tl.load(first + 2 * split * plane, columns < WIDTH)
        up += tl.load(first + (2 * split + 1) * plane, columns < WIDTH)
    store_rows(out, scales, activate(gate, up, ACTIVATION).to(DTYPE), slots, slots < count, tile, WIDTH, SCALE_BLOCK)


@triton.jit
def _down_tile(x, x_scales, matrix, out, expert, slots, count, tile, P: tl.constexpr):
    values, _ = multiply(x, P.depth, x_scales, slots, slots < count, matrix, expert, tile, 0, P)
    store_rows(out, None, values, slots, slots < count, tile, P.outputs, P.block_n)


@triton.jit
def _down_tiles(x, x_scales, matrix, out, expert, slots, count, first, P: tl.constexpr):
    TILES: tl.constexpr = (P.outputs + P.block_n - 1) // P.block_n
    if P.tiles == 1:  # inside even a loop of one pass, the product would be slower
        _down_tile(x, x_scales, matrix, out, expert, slots, count, first, P)
    else:
        # Flattened, the loops form one pipeline, so a tile's loads start while the tile before it is being stored.
        for tile in tl.range(first, tl.minimum(first + P.tiles, TILES), num_stages=P.stages, flatten=True):
            _down_tile(x, x_scales, matrix, out, expert, slots, count, tile, P)


@triton.jit(do_not_specialize=["count"])
def down_product(
    x, x_scales, matrix, out, ids, ids_stride, sorted_slots, count,
    S: tl.constexpr, P: tl.constexpr, SHORT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(PDL)
    expert, block, first, is_short = _find_work(ids, ids_stride, sorted_slots, count, S, P, SHORT)
    if expert >= 0:
        if SHORT.block_m < P.block_m and is_short:
            few = _slots_of(block, sorted_slots, count, P.block_m, SHORT.block_m)
            _down_tiles(x, x_scales, matrix, out, expert, few, count, first, SHORT)
        else:
            slots = _slots_of(block, sorted_slots, count, P.block_m, P.block_m)
            _down_tiles(x, x_scales, matrix, out, expert, slots, count, first, P)


@triton.jit
def combine(
    x, weights, weights_stride, ids, ids_stride, shared, shared_stride, out, out_stride,
    S: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Unlike `sum_reduce`, this also skips the ids that are too large, whose rows of `x` were never written."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_previous_kernel(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(tl.constexpr(S.top_k)):
        expert = tl.load(ids + token * ids_stride + slot)
        present = (expert >= 0) & (expert < S.experts)
        weight = tl.where(present, tl.load(weights + token * weights_stride + slot).to(tl.float32), 0.0)
        values = tl.load(x + (token * S.top_k + slot) * WIDTH + columns, present & (columns < WIDTH), other=0.0)
        total += weight * values.to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * shared_stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * out_stride + columns, total, columns < WIDTH)

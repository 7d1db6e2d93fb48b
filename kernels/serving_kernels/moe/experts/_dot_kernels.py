"""`fused_experts` for a few tokens, as dot products of one token with whole rows of weights.

Such a call takes about as long as reading its weights, so the tensor cores have nothing to add. Without them a program
can take just a few rows and ask for all their bytes at once. The second kernel takes the same rows of all the token's
experts, so it also does the weighted sum, and it loads them while the first kernel is still running.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.triton import await_previous_kernel
from .value_kernels import SCALE_BLOCK, activate, quantize


class Dots(NamedTuple):
    """What is compiled into a product. Terms come in groups of `SCALE_BLOCK`, and the slots' groups lie end to end."""

    outputs: int  # of the gate alone, in the first product
    depth: int
    experts: int
    slots: int  # that one program sums over
    rows: int  # outputs for one program, which share their scales
    groups: int  # in one step
    steps: int
    vector: int  # weights in 16 bytes
    fp8: bool
    biased: bool
    interleaved: bool = False


@triton.jit
def _expert_of(ids, slots, D: tl.constexpr):
    """-1 for an absent slot."""
    given = tl.load(ids + slots, slots < D.slots, other=-1)
    return tl.where((given >= 0) & (given < D.experts), given, -1).to(tl.int32)


@triton.jit
def _locate(ids, step, D: tl.constexpr):
    """Return the slot and expert of each of a step's groups, and its place among that slot's groups."""
    PER_SLOT: tl.constexpr = (D.depth + SCALE_BLOCK - 1) // SCALE_BLOCK
    groups = step * D.groups + tl.arange(0, D.groups)
    return groups // PER_SLOT, _expert_of(ids, groups // PER_SLOT, D), groups % PER_SLOT


@triton.jit
def _terms(place, D: tl.constexpr):
    _, experts, blocks = place
    terms, inside = blocks[:, None] * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :], (experts >= 0)[:, None]
    if D.depth // SCALE_BLOCK * SCALE_BLOCK < D.depth:
        inside &= terms < D.depth
    return terms, inside


@triton.jit
def _load_weights(matrix, place, first, factors, D: tl.constexpr):
    """Return a step of each row from `first` on, as [groups, SCALE_BLOCK], and the number to multiply each group by.

    The rows stay apart so that a thread gets the same terms of all of them, and converts its activations only once.
    """
    slots, experts, blocks = place[0], place[1].to(tl.int64), place[2]
    terms, inside = _terms(place, D)
    pointers = matrix.data + first * matrix.row_stride + experts[:, None] * matrix.expert_stride + terms
    rows = ()
    for _ in tl.static_range(tl.constexpr(D.rows)):
        rows += (tl.load(pointers, inside, other=0.0),)
        pointers += matrix.row_stride * (1 + D.interleaved)
    scales = tl.full([D.groups], 1.0, tl.float32)
    if D.fp8:
        row = matrix.scales + experts * matrix.scale_expert_stride + first // SCALE_BLOCK * matrix.scale_row_stride
        scales = tl.load(row + blocks, experts >= 0, other=0.0)
    if factors is not None:
        scales *= tl.load(factors + slots, experts >= 0, other=0.0).to(tl.float32)
    return rows, scales


@triton.jit
def _load_activations(x, place, D: tl.constexpr):
    terms, inside = _terms(place, D)
    return tl.load(x + place[0][:, None] * D.depth + terms, inside, other=0.0)


@triton.jit
def _as_operand(values, D: tl.constexpr):
    if D.fp8:
        codes, scales = quantize(values)
        values = codes.to(tl.float32) * scales[:, None]
    return values.to(tl.float32)


@triton.jit
def _stacked(parts):
    """Join tensors of one shape along a new last axis."""
    HALF: tl.constexpr = len(parts) // 2
    if HALF == 0:
        stack = parts[0][:, :, None]
    else:
        evens, odds = (), ()
        for pair in tl.static_range(HALF):
            evens += (parts[2 * pair],)
            odds += (parts[2 * pair + 1],)
        stack = tl.join(_stacked(evens), _stacked(odds)).reshape(parts[0].shape[0], parts[0].shape[1], 2 * HALF)
    return stack


@triton.jit
def _multiply(weights, x, D: tl.constexpr):
    """Return the sums of the terms that each thread has loaded, [groups, threads of a group, rows]."""
    rows, scales = weights
    sums = ()
    for row in tl.static_range(tl.constexpr(D.rows)):
        sums += (tl.sum((rows[row].to(tl.float32) * x).reshape(D.groups, SCALE_BLOCK // D.vector, D.vector), 2),)
    return _stacked(sums) * scales[:, None, None]


@triton.jit
def _across_threads(sums):
    return tl.sum(sums.reshape(sums.shape[0] * sums.shape[1], sums.shape[2]), 0)


@triton.jit
def gate_up_dots(
    hidden, stride, matrix, ids, ids_stride, out,
    TOP_K: tl.constexpr, D: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write the activated values [slots, outputs]. Those of an absent slot are never read."""
    TILES: tl.constexpr = D.outputs // D.rows
    slot, first = (tl.program_id(0) // TILES).to(tl.int64), (tl.program_id(0) % TILES).to(tl.int64) * D.rows
    x, ids = hidden + slot // TOP_K * stride, ids + slot // TOP_K * ids_stride + slot % TOP_K
    gate_row = first * (1 + D.interleaved)
    up_row = gate_row + (1 if D.interleaved else D.outputs)
    await_previous_kernel(PDL)
    gate = tl.full([D.groups, SCALE_BLOCK // D.vector, D.rows], 0.0, tl.float32)
    up = tl.zeros_like(gate)
    for step in range(D.steps):
        place = _locate(ids, step, D)
        values = _load_activations(x, place, D)
        gates, ups = _load_weights(matrix, place, gate_row, None, D), _load_weights(matrix, place, up_row, None, D)
        operand = _as_operand(values, D)
        gate, up = gate + _multiply(gates, operand, D), up + _multiply(ups, operand, D)
    both = tl.join(gate, up).reshape(D.groups, SCALE_BLOCK // D.vector, 2 * D.rows)
    gate_sums, up_sums = _across_threads(both).reshape(D.rows, 2).split()
    rows = tl.arange(0, D.rows)
    if D.biased:
        expert = tl.maximum(_expert_of(ids, 0, D), 0).to(tl.int64)
        bias = matrix.bias + expert * matrix.bias_stride + rows * (1 + D.interleaved)
        gate_sums, up_sums = gate_sums + tl.load(bias + gate_row), up_sums + tl.load(bias + up_row)
    tl.store(out + slot * D.outputs + first + rows, activate(gate_sums, up_sums, ACTIVATION))


@triton.jit
def down_dots(
    x, matrix, ids, ids_stride, weights, weights_stride, shared, shared_stride, out, out_stride,
    SLOTS: tl.constexpr, EARLY: tl.constexpr, D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`SLOTS` is the next power of two from `D.slots`. The weights of `EARLY` steps are loaded ahead."""
    TILES: tl.constexpr = D.outputs // D.rows
    token, first = (tl.program_id(0) // TILES).to(tl.int64), (tl.program_id(0) % TILES).to(tl.int64) * D.rows
    x, ids, weights = x + token * (D.slots * D.depth), ids + token * ids_stride, weights + token * weights_stride
    # This kernel starts only once `gate_up_dots` has waited for all earlier ones, so all but `x` is final.
    places, early, values = (), (), ()
    for step in tl.static_range(EARLY):
        places += (_locate(ids, step, D),)
    for step in tl.static_range(EARLY):
        early += (_load_weights(matrix, places[step], first, weights, D),)
    await_previous_kernel(PDL)
    for step in tl.static_range(EARLY):
        values += (_load_activations(x, places[step], D),)
    total = tl.full([D.groups, SCALE_BLOCK // D.vector, D.rows], 0.0, tl.float32)
    for step in tl.static_range(EARLY):
        total += _multiply(early[step], _as_operand(values[step], D), D)
    for later in range(EARLY, D.steps):
        place = _locate(ids, later, D)
        loaded = _load_weights(matrix, place, first, weights, D)
        total += _multiply(loaded, _as_operand(_load_activations(x, place, D), D), D)
    sums, rows = _across_threads(total), first + tl.arange(0, D.rows)
    if D.biased:
        slots = tl.arange(0, SLOTS)[:, None]
        experts = _expert_of(ids, slots, D).to(tl.int64)
        bias = tl.load(matrix.bias + experts * matrix.bias_stride + rows[None, :], experts >= 0, other=0.0)
        sums += tl.sum(bias.to(tl.float32) * tl.load(weights + slots, experts >= 0, other=0.0).to(tl.float32), 0)
    if shared is not None:
        sums += tl.load(shared + token * shared_stride + rows).to(tl.float32)
    tl.store(out + token * out_stride + rows, sums)

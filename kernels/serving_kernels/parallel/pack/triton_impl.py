"""`pack_tokens` in Triton: number each rank's tokens, and then read each token once and write all its messages."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...moe.experts import require_fp8_support
from ...moe.experts.value_kernels import SCALE_BLOCK, quantize
from ...runtime.sizes import cdiv, next_power_of_2
from ...runtime.triton import await_previous_kernel, launch_options
from ..messages import layout_of
from ._types import PackedTokens, empty_packed

_SLOTS_PER_TILE, _NUMBERING_WARPS = 8192, 8


class Ranks(NamedTuple):
    total: int
    padded: int  # total, rounded up to a power of two
    experts: int  # of each
    slots: int  # top_k, rounded up to a power of two
    has_capacity: bool


@triton.jit
def _load_owners(pointers, mask, R: tl.constexpr):
    """Return each slot's rank, or -1 if it has none, and its expert's id on that rank."""
    given = tl.load(pointers, mask, other=-1)
    is_present = (given >= 0) & (given < R.total * R.experts)
    expert = tl.where(is_present, given, 0).to(tl.int32)
    return tl.where(is_present, expert // R.experts, -1), expert % R.experts


@triton.jit
def _store_routing(messages, targets, mask, slots, weights, ids, L: tl.constexpr):
    first, mask = messages + targets.to(tl.int64)[:, None] * L.words + slots, mask[:, None] & (slots < L.top_k)
    tl.store(first + L.weights, weights.to(tl.int32, bitcast=True), mask)
    tl.store(first + L.ids, ids, mask)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _number_tokens(
    ids, ids_stride, tokens, capacity, positions, counts, messages,
    R: tl.constexpr, L: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one rank. A token's first slot on it gets the token's position, and its later ones get -1."""
    rank, slots = tl.program_id(0), tl.arange(0, R.slots)[None, :]
    await_previous_kernel(PDL)
    count = 0
    for start in range(0, tokens, TILE):
        rows = (start + tl.arange(0, TILE)).to(tl.int64)[:, None]
        owners, _ = _load_owners(ids + rows * ids_stride + slots, (rows < tokens) & (slots < L.top_k), R)
        first = tl.min(tl.where(owners == rank, slots, R.slots), 1)
        is_sent = (first < R.slots).to(tl.int32)
        position = tl.where(slots == first[:, None], (count + tl.cumsum(is_sent, 0) - 1)[:, None], -1)
        tl.store(positions + rows * L.top_k + slots, position, owners == rank)
        count += tl.sum(is_sent)
    tl.store(counts + rank, count)
    if R.has_capacity:
        for start in range(count, capacity, TILE):
            spare = start + tl.arange(0, TILE)
            zeros = tl.zeros_like(spare[:, None] + slots)
            _store_routing(messages, rank * capacity + spare, spare < capacity, slots, zeros, zeros - 1, L)


@triton.jit
def _find_rows(positions, owners, counts, capacity, R: tl.constexpr):
    """Return the message that each slot begins, and whether it is written."""
    if R.has_capacity:
        rows = tl.where(positions < capacity, owners * capacity + positions, capacity * R.total)
        is_written = (positions >= 0) & (positions < capacity)
    else:
        ranks = tl.arange(0, R.padded)[None, :]
        sizes = tl.load(counts + ranks, ranks < R.total, other=0)
        rows = tl.sum(tl.where(ranks < owners[:, None], sizes, 0), 1) + positions
        is_written = positions >= 0
    return tl.where(positions >= 0, rows, -1), is_written


@triton.jit
def _copy_block(source, messages, targets, is_written, block, L: tl.constexpr, BLOCK: tl.constexpr):
    """The block is read once, and stays in registers while it is stored in each message."""
    GROUPS: tl.constexpr = BLOCK // SCALE_BLOCK
    groups = block * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :]
    values = tl.load(source + columns, columns < L.width, other=0.0)
    if L.fp8:
        values, scales = quantize(values)
    targets = tl.where(is_written, targets, -1)
    for slot in range(L.top_k):
        target = tl.max(tl.where(tl.arange(0, targets.shape[0]) == slot, targets, -1))
        if target >= 0:
            message = messages + target.to(tl.int64) * L.words
            tl.store(message.to(tl.pointer_type(values.dtype)) + columns, values, columns < L.width)
            if L.fp8:
                tl.store(message + L.scales + groups, scales.to(tl.int32, bitcast=True), groups < L.weights - L.scales)


@triton.jit(do_not_specialize=["capacity"])
def _write_messages(
    hidden, stride, weights, weights_stride, ids, ids_stride, capacity, positions, counts, messages, rows,
    R: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (L.width + BLOCK - 1) // BLOCK
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    slots = tl.arange(0, R.slots)
    await_previous_kernel(PDL)
    owners, experts = _load_owners(ids + token * ids_stride + slots, slots < L.top_k, R)
    position = tl.load(positions + token * L.top_k + slots, owners >= 0, other=-1)
    targets, is_written = _find_rows(position, owners, counts, capacity, R)
    _copy_block(hidden + token * stride, messages, targets, is_written, block, L, BLOCK)
    if block == 0:
        tl.store(rows + token * L.top_k + slots, targets, slots < L.top_k)
        is_shared = owners[:, None] == owners[None, :]  # [message, slot]
        weight = tl.load(weights + token * weights_stride + slots, slots < L.top_k).to(tl.float32)
        routing = tl.where(is_shared, weight[None, :], 0.0), tl.where(is_shared, experts[None, :], -1)
        _store_routing(messages, targets, is_written, slots[None, :], routing[0], routing[1], L)


def pack_tokens(
    hidden: Tensor,
    weights: Tensor,
    ids: Tensor,
    physical_experts: int,
    ranks: int,
    capacity: int | None,
    fp8: bool,
    *,
    BLOCK: int = 2048,
    num_warps: int = 4,
    PDL: bool = True,
) -> PackedTokens:
    if fp8:
        require_fp8_support(hidden.device, "fp8 is True")
    out = empty_packed(hidden, weights, ids, physical_experts, ranks, capacity, fp8)
    (tokens, top_k), options = ids.shape, launch_options(PDL, ids.device)
    layout, slots = layout_of(hidden.shape[1], top_k, hidden.dtype, fp8), next_power_of_2(top_k)
    shape = Ranks(ranks, next_power_of_2(ranks), physical_experts // ranks, slots, capacity is not None)
    shared = capacity or 0, ids.new_empty(ids.shape, dtype=torch.int32), out.counts, out.messages
    # Two sizes of tile keep a decoding step short, without a compile for every batch size.
    tile = 128 if max(tokens, capacity or 0) <= 256 else _SLOTS_PER_TILE // slots
    _number_tokens[(ranks,)](
        ids, ids.stride(0), tokens, *shared, shape, layout, tile, num_warps=_NUMBERING_WARPS, **options
    )
    if tokens:
        _write_messages[(tokens * cdiv(layout.width, BLOCK),)](
            hidden, hidden.stride(0), weights, weights.stride(0), ids, ids.stride(0), *shared, out.rows,
            shape, layout, BLOCK, num_warps=num_warps, **options,
        )  # fmt: skip
    return out

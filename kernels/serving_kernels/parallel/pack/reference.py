"""The specification of `pack_tokens`. It reads the number of messages, so on a GPU it waits for it."""

import torch
from torch import Tensor

from ...moe.experts.reference import quantize
from ..messages import layout_of, parts_of
from ._types import PackedTokens, empty_packed


def pack_tokens(
    hidden: Tensor, weights: Tensor, ids: Tensor, physical_experts: int, ranks: int, capacity: int | None, fp8: bool
) -> PackedTokens:
    out, per_rank = (
        empty_packed(hidden, weights, ids, physical_experts, ranks, capacity, fp8),
        physical_experts // ranks,
    )
    owners = torch.where((ids >= 0) & (ids < physical_experts), ids // per_rank, -1)
    owned = owners == torch.arange(ranks, device=ids.device)[:, None, None]  # [ranks, tokens, top_k]
    rank, token = owned.any(2).nonzero().T
    slots = owned[rank, token]
    out.counts.copy_(owned.any(2).sum(1))

    row = torch.arange(len(rank), device=ids.device)
    if capacity is not None:
        position = row - (out.counts.cumsum(0) - out.counts)[rank]
        row = torch.where(position < capacity, rank * capacity + position, len(out.messages))
    out.rows.fill_(-1)[token, slots.int().argmax(1)] = row.int()

    row, token, slots = (each[row < len(out.messages)] for each in (row, token, slots))
    parts = parts_of(out.messages.zero_(), layout_of(hidden.shape[1], ids.shape[1], hidden.dtype, fp8), hidden.dtype)
    parts.ids.fill_(-1)[row] = torch.where(slots, ids[token] % per_rank, -1).int()
    parts.weights[row] = torch.where(slots, weights[token], 0).float()
    if fp8:
        values, scales = quantize(hidden.float())
        parts.values[row], parts.scales[row] = values[token], scales[token]
    else:
        parts.values[row] = hidden[token]
    return out

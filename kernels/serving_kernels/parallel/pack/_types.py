"""The result type of `pack_tokens`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..messages import layout_of


class PackedTokens(NamedTuple):
    """The result of `pack_tokens`. All three are int32.

    messages: one row for each token and rank that needs it, by rank and then by token. It holds the token's values,
        its weights and the rank's own ids of its experts. The slots that are not for this rank have id -1 and weight 0.
    rows: [tokens, top_k], the message that each slot began. It is -1 for a slot that is absent or that shares an
        earlier slot's rank, and `len(messages)` for one whose message did not fit.
    counts: [ranks], the tokens that need each rank, with those that did not fit.
    """

    messages: Tensor
    rows: Tensor
    counts: Tensor


def empty_packed(
    hidden: Tensor, weights: Tensor, ids: Tensor, physical_experts: int, ranks: int, capacity: int | None, fp8: bool
) -> PackedTokens:
    tokens, top_k = ids.shape
    rows = tokens * min(top_k, ranks) if capacity is None else ranks * capacity
    shapes = (rows, layout_of(hidden.shape[1], top_k, hidden.dtype, fp8).words), ids.shape, (ranks,)
    return PackedTokens(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))

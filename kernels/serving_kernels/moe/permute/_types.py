"""The result type of `permute`."""

from typing import NamedTuple

import torch


class Permutation(NamedTuple):
    """The result of `permute`: the activations sorted by expert, and where each expert and each slot is in them.

    `hidden` is [tokens * top_k, width], and expert e owns its rows from `offsets[e]` up to `offsets[e + 1]`.
    Each dropped slot leaves a row past `offsets[-1]`, which is not written and may hold anything.
    `rows` [tokens, top_k] is the row of each slot, or -1 for a dropped one. `offsets` and `rows` are int32.
    """

    hidden: torch.Tensor
    offsets: torch.Tensor
    rows: torch.Tensor


def empty_permutation(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int) -> Permutation:
    return Permutation(
        hidden.new_empty((ids.numel(), hidden.shape[1])),
        ids.new_empty(num_experts + 1, dtype=torch.int32),
        ids.new_empty(ids.shape, dtype=torch.int32),
    )

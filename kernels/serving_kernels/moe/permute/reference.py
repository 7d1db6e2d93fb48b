"""The specification of `permute`."""

import torch

from ..align.reference import inverse, sort_by_expert
from ._types import Permutation


def permute(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int) -> Permutation:
    rows, offsets = sort_by_expert(ids, num_experts, block_size=1)
    tokens = inverse(rows, len(rows), filler=0) // max(1, ids.shape[1])
    return Permutation(hidden[tokens], offsets.int(), rows.int().view(ids.shape))

"""What aligning takes and returns."""

from typing import Any, NamedTuple

import torch

from ...runtime import arguments as check

MOST_EXPERTS = 1024
# For slots, and again for padding: together they stay well inside int32.
MOST_PLACES = 2**29


class Alignment(NamedTuple):
    """All int32. Block b is `slots[b * block_size : (b + 1) * block_size]`, and belongs to `block_experts[b]`.

    `padded_count` [1] is how much of `slots` is in use. Padding, and the rest of `slots`, is tokens * top_k;
    the rest of `block_experts` is -1.
    """

    slots: torch.Tensor
    block_experts: torch.Tensor
    padded_count: torch.Tensor


def checked_experts(ids: Any, num_experts: Any) -> int:
    check.tensor("ids", ids, check.INTEGERS, (2,))
    if ids.numel() > MOST_PLACES:
        raise ValueError(f"ids has {ids.numel()} slots but must have at most {MOST_PLACES}")
    return check.integer("num_experts", num_experts, 1, MOST_EXPERTS, "the most that is supported")


def empty_alignment(ids: torch.Tensor, num_experts: int, block_size: int) -> Alignment:
    """Room for the worst case, in which every expert that can have a slot needs the most padding."""
    blocks = (ids.numel() + torch.sym_min(num_experts, ids.numel()) * (block_size - 1)) // block_size
    return Alignment(*(ids.new_empty(size, dtype=torch.int32) for size in (blocks * block_size, blocks, 1)))

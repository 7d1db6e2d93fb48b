"""The result type of `align_blocks`, and the limits on its arguments."""

from typing import Any, NamedTuple

import torch

from ...runtime import arguments as check

MAX_EXPERTS = 1024
# The limit on the number of slots, and separately on the padding, so that their sum stays well inside int32.
MAX_ENTRIES = 2**29


class Alignment(NamedTuple):
    """The result of `align_blocks`: slots sorted by expert and padded into blocks. All three tensors are int32.

    Block b is `slots[b * block_size : (b + 1) * block_size]`, and belongs to expert `block_experts[b]`.
    `padded_count` [1] is how much of `slots` is in use. Padding and the unused entries of `slots` hold
    tokens * top_k, and the unused entries of `block_experts` hold -1.
    """

    slots: torch.Tensor
    block_experts: torch.Tensor
    padded_count: torch.Tensor


def checked_experts(ids: Any, num_experts: Any) -> int:
    check.tensor("ids", ids, check.INTEGERS, (2,))
    if ids.numel() > MAX_ENTRIES:
        raise ValueError(f"ids has {ids.numel()} slots but must have at most {MAX_ENTRIES}")
    return check.integer("num_experts", num_experts, 1, MAX_EXPERTS, "the most that is supported")


def empty_alignment(ids: torch.Tensor, num_experts: int, block_size: int) -> Alignment:
    """Allocate for the worst case, in which as many experts as possible each need `block_size - 1` of padding."""
    blocks = (ids.numel() + torch.sym_min(num_experts, ids.numel()) * (block_size - 1)) // block_size
    return Alignment(*(ids.new_empty(size, dtype=torch.int32) for size in (blocks * block_size, blocks, 1)))

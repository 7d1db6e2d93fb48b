"""The specification of `align_blocks`."""

import torch

from ._types import Alignment, empty_alignment


def align_blocks(ids: torch.Tensor, num_experts: int, block_size: int) -> Alignment:
    positions, starts = sort_by_expert(ids, num_experts, block_size)
    out = empty_alignment(ids, num_experts, block_size)
    slots = inverse(positions, len(out.slots), filler=ids.numel())
    block_starts = torch.arange(len(out.block_experts), device=ids.device) * block_size
    experts = torch.searchsorted(starts, block_starts, right=True) - 1
    return Alignment(slots.int(), torch.where(experts < num_experts, experts, -1).int(), starts[-1:].int())


def sort_by_expert(ids: torch.Tensor, num_experts: int, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each slot's sorted position (-1 if it is dropped), and each expert's start followed by the total."""
    ids = ids.flatten().long()
    experts, order = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).sort(stable=True)
    unpadded_starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device))
    padded_counts = (unpadded_starts.diff() + block_size - 1) // block_size * block_size
    starts = torch.cat([padded_counts.new_zeros(1), padded_counts.cumsum(0)])
    positions = torch.arange(len(ids), device=ids.device) + (starts - unpadded_starts)[experts]
    return torch.empty_like(ids).scatter(0, order, torch.where(experts < num_experts, positions, -1)), starts


def inverse(positions: torch.Tensor, size: int, filler: int) -> torch.Tensor:
    """The slot at each position. Dropped slots go to a spare position, since filtering them would sync with the GPU."""
    slots = torch.arange(len(positions), device=positions.device)
    return positions.new_full((size + 1,), filler).scatter(0, torch.where(positions < 0, size, positions), slots)[:size]

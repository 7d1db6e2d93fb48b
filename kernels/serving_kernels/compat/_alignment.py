"""Give an alignment the lengths that an engine allocates."""

import torch

from ..moe.align import Alignment
from ..runtime.sizes import cdiv


def resized(alignment: Alignment, length: int, block_size: int, filler: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`length` slots and the experts of their blocks. Engines size their grids by these lengths."""
    slots, experts, _ = alignment
    blocks = cdiv(length, block_size)
    if slots.shape[0] == length:
        return slots, experts
    if slots.shape[0] > length:
        return slots[:length], experts[:blocks]
    # Padding each of the two would take four launches. This takes one for both fillers, and one to join everything.
    fillers = torch.arange(filler, -2, -filler - 1, dtype=torch.int32, device=slots.device)
    start = cdiv(length, 4) * 4  # the experts stay aligned to 16 bytes, on which Triton specialises its kernels
    joined = torch.cat(
        [slots, fillers[0].expand(start - slots.shape[0]), experts, fillers[1].expand(blocks - experts.shape[0])]
    )
    return joined[:length], joined[start:]

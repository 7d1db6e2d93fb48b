"""How rows of logits are aligned to sectors, the 32-byte units in which a GPU reads and writes memory."""

import torch

from ...runtime.sizes import SECTOR_BYTES, cdiv


def is_aligned(logits: torch.Tensor) -> bool:
    """Whether every row starts on a sector."""
    return logits.data_ptr() % SECTOR_BYTES == 0 and logits.stride(0) * logits.itemsize % SECTOR_BYTES == 0


def misalignment(logits: torch.Tensor) -> int:
    """The number of elements from the start of the first row's sector to the start of that row."""
    return logits.data_ptr() % SECTOR_BYTES // logits.itemsize


def blocks_per_row(logits: torch.Tensor, columns: int, block: int) -> int:
    """Blocks start on sector boundaries. In an unaligned row the first starts early, so one more may be needed."""
    return cdiv(columns + (0 if is_aligned(logits) else SECTOR_BYTES // logits.itemsize - 1), block)

"""Where rows of logits lie among the 32-byte sectors that memory moves."""

import torch

from ...runtime.sizes import SECTOR_BYTES, cdiv


def is_aligned(logits: torch.Tensor) -> bool:
    """Whether every row starts on a sector."""
    return logits.data_ptr() % SECTOR_BYTES == 0 and logits.stride(0) * logits.itemsize % SECTOR_BYTES == 0


def lead(logits: torch.Tensor) -> int:
    """The elements between the first row and the start of its sector."""
    return logits.data_ptr() % SECTOR_BYTES // logits.itemsize


def blocks_per_row(logits: torch.Tensor, columns: int, block: int) -> int:
    """Blocks start on a sector, so in a row that does not they start early, and one more may be needed."""
    return cdiv(columns + (0 if is_aligned(logits) else SECTOR_BYTES // logits.itemsize - 1), block)

"""The checks of logits and a mask that go together."""

from typing import Any

import torch

from ...runtime import arguments as check

# Columns are 32-bit, and a block reaches a little past its row.
_MOST_COLUMNS = 2**30


def checked_matrices(logits: Any, bitmask: Any, vocab_size: Any) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Both tensors as matrices, and the size of the vocabulary."""
    check.tensor("logits", logits, check.FLOATS, (1, 2))
    check.tensor("bitmask", bitmask, (torch.int32,), (1, 2))
    logits, bitmask = (rows if rows.dim() == 2 else rows[None] for rows in (logits, bitmask))
    if logits.shape[1] > _MOST_COLUMNS:
        raise ValueError(f"logits has {logits.shape[1]} columns but must have at most {_MOST_COLUMNS}")
    covered = min(logits.shape[1], 32 * bitmask.shape[1])
    if vocab_size is None:
        return logits, bitmask, covered
    bound = "the columns that logits and bitmask both cover"
    return logits, bitmask, check.integer("vocab_size", vocab_size, 0, covered, bound)

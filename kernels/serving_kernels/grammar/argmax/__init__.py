"""Select the greedy token among those that a grammar allows."""

import torch
from torch import Tensor

from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ..bitmask import checked_matrices


def table_case(logits: Tensor, bitmask: Tensor, vocab_size: int) -> dict[str, Value]:
    return {"itemsize": logits.itemsize, "vocab": vocab_size, "rows": next_power_of_2(logits.shape[0])}


def _empty(logits: Tensor, bitmask: Tensor, vocab_size: int) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@shipped_op(table_case=table_case, untuned="cuda", empty=_empty)
def masked_argmax(logits: Tensor, bitmask: Tensor, *, vocab_size: int | None = None, backend: str = "auto") -> Tensor:
    """Return each row's allowed token with the largest logit (int64), or -1 if the row allows none.

    The arguments are those of `apply_bitmask`, and `logits` is left unchanged. The lowest id wins a tie,
    and NaN counts as the largest value, as in `torch.argmax`.
    """
    rows, words, vocab_size = checked_matrices(logits, bitmask, vocab_size)
    if rows.shape[0] != words.shape[0]:
        raise ValueError(f"bitmask has {len(words)} rows but logits has {len(rows)}")
    tokens = masked_argmax.backends.run(backend, rows, words, vocab_size)
    return tokens if logits.dim() == 2 else tokens[0]

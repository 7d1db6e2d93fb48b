"""Pick the greedy token among those that a grammar allows."""

import torch

from ..._compiling import call_op
from ...runtime._backends import Backends, power_of_two
from ...runtime._replay import replayable
from ...runtime._table_format import Value
from ..bitmask._arguments import checked

__all__ = ["masked_argmax"]


def _case(logits: torch.Tensor, bitmask: torch.Tensor, vocab_size: int) -> dict[str, Value]:
    return {"itemsize": logits.itemsize, "vocab": vocab_size, "rows": power_of_two(logits.shape[0])}


def _empty(logits: torch.Tensor, bitmask: torch.Tensor, vocab_size: int) -> torch.Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


_backends = Backends("masked_argmax", __name__, untuned="cuda", case=_case, empty=_empty)


def masked_argmax(
    logits: torch.Tensor, bitmask: torch.Tensor, *, vocab_size: int | None = None, backend: str = "auto"
) -> torch.Tensor:
    """For each row, the allowed token with the largest logit (int64), or -1 if the row allows none.

    The arguments are those of `apply_bitmask`, and `logits` is left unchanged. The lowest id wins a tie,
    and NaN counts as the largest value, as in `torch.argmax`.
    """
    if torch.compiler.is_compiling():
        return call_op(torch.ops.serving_kernels.masked_argmax, logits, bitmask, vocab_size, backend)
    return _masked_argmax(logits, bitmask, vocab_size, backend)


@replayable()
def _masked_argmax(logits: torch.Tensor, bitmask: torch.Tensor, vocab_size: int | None, backend: str) -> torch.Tensor:
    rows, words, vocab_size = checked(logits, bitmask, vocab_size)
    if rows.shape[0] != words.shape[0]:
        raise ValueError(f"bitmask has {len(words)} rows but logits has {len(rows)}")
    tokens = _backends.run(backend, logits.device, rows, words, vocab_size)
    return tokens if logits.dim() == 2 else tokens[0]

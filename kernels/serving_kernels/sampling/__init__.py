"""Draw each row's next token, with the grammar mask and every filter applied on the way."""

import torch
from torch import Tensor

from ..runtime import arguments as check
from ..runtime.dispatch import Value, shipped_op
from ..runtime.sizes import next_power_of_2
from ._layout import MAX_VOCAB

_INT64 = -(2**63), 2**63 - 1


def table_case(
    logits: Tensor,
    bitmask: Tensor | None,
    vocab_size: int,
    seeds: int | Tensor,
    positions: int | Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
) -> dict[str, Value]:
    """A filter that is a tensor counts as being on. Top-k decides how a row is drawn, whatever the other filters."""
    has_top_k = isinstance(top_k, Tensor) or top_k > 0 or (not isinstance(temperature, Tensor) and temperature == 0)
    has_share = isinstance(top_p, Tensor) or isinstance(min_p, Tensor) or top_p < 1 or min_p > 0
    return {
        "itemsize": logits.itemsize,
        "vocab": vocab_size,
        "filter": "top_k" if has_top_k else "top_p" if has_share else "none",
        "masked": bitmask is not None,
        "rows": next_power_of_2(logits.shape[0]),
    }


def _empty(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@shipped_op(table_case=table_case, untuned="cuda", empty=_empty)
def sample(
    logits: Tensor,
    *,
    seeds: int | Tensor,
    positions: int | Tensor = 0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Draw a token (int64) from each row of `logits` [rows, width], or give -1 if the row has none left.

    The steps are mask, temperature, top-k, top-p on the renormalised rest, min-p and the draw. Each parameter from
    `seeds` to `min_p` is a number, or a tensor with one value per row. Temperature 0 is greedy, and `top_k` 0 or -1 is
    off. The lower id wins a tie, and NaN counts as -inf. `bitmask` and `vocab_size` are those of `apply_bitmask`.

    A row's draw depends only on its own logits, parameters, seed and position. Give each request its own seed, and
    advance its position at every step. `logits` is left unchanged.
    """
    check.tensor("logits", logits, check.FLOATS, (2,))
    rows, vocab_size = logits.shape[0], _checked_vocab_size(logits, bitmask, vocab_size)
    integers = [
        _checked_integer("seeds", seeds, rows, *_INT64),
        _checked_integer("positions", positions, rows, 0, _INT64[1]),
    ]
    filters = [
        _checked_float("temperature", temperature, rows, "0 or more"),
        _checked_integer("top_k", top_k, rows, -1, _INT64[1]),
        _checked_float("top_p", top_p, rows, "above 0 and at most 1"),
        _checked_float("min_p", min_p, rows, "0 to 1"),
    ]
    return sample.backends.run(backend, logits, bitmask, vocab_size, *integers, *filters)


def _checked_vocab_size(logits: Tensor, bitmask: Tensor | None, vocab_size: int | None) -> int:
    covered, bound = logits.shape[1], "the columns of logits"
    if bitmask is not None:
        check.tensor("bitmask", bitmask, (torch.int32,), (2,))
        if bitmask.shape[0] != logits.shape[0]:
            raise ValueError(f"bitmask has {bitmask.shape[0]} rows but logits has {logits.shape[0]}")
        covered, bound = min(covered, 32 * bitmask.shape[1]), "the columns that logits and bitmask both cover"
    size = covered if vocab_size is None else check.integer("vocab_size", vocab_size, 0, covered, bound)
    if size > MAX_VOCAB:
        raise ValueError(f"the vocabulary has {size} tokens but must have at most {MAX_VOCAB}")
    return size


def _checked_per_row(name: str, value: Tensor, rows: int, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    check.tensor(name, value, dtypes, (1,))
    if value.shape[0] != rows:
        raise ValueError(f"{name} has {value.shape[0]} entries but logits has {rows} rows")
    return value


def _checked_integer(name: str, value: int | Tensor, rows: int, low: int, high: int) -> int | Tensor:
    if isinstance(value, Tensor):
        return _checked_per_row(name, value, rows, check.INTEGERS)
    return check.integer(name, value, low, high)


def _checked_float(name: str, value: float | Tensor, rows: int, allowed: str) -> float | Tensor:
    if isinstance(value, Tensor):
        return _checked_per_row(name, value, rows, check.FLOATS)
    number = check.number(name, value)
    if not {"temperature": number >= 0, "top_p": 0 < number <= 1, "min_p": 0 <= number <= 1}[name]:
        raise ValueError(f"{name} is {value} but must be {allowed}")
    return number

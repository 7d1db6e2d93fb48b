"""The sizes that both back ends share, and what their kernels are told of the parameters, each a number or a tensor.

These sizes decide which token a seed draws, so none of them is a config parameter: a request must draw the same
tokens whichever back end and config its batch's size selects.
"""

from torch import Tensor

CHUNK = 128  # the tokens that the first kernel sums up in one maximum and one sum
SHORT_K = 128  # up to this top-k, the kept tokens are sorted and drawn from directly
CAPACITY = 2 * SHORT_K  # the most tokens that are ever sorted
MAX_VOCAB = 2**19  # a row's chunks must fit in shared memory


def needed_methods(vocab_size: int, temperature: float | Tensor, top_k: int | Tensor) -> dict[str, bool]:
    """Whether any row may have a top-k, and whether any may lack a short one. Numbers let a kernel leave out code."""
    if isinstance(top_k, Tensor):
        return {"SEARCHES": True, "REJECTS": True}
    has_top_k = 0 < top_k < vocab_size
    may_be_greedy = isinstance(temperature, Tensor) or temperature < 1e-29  # a little above the kernels' own limit
    return {"SEARCHES": has_top_k or may_be_greedy, "REJECTS": not (has_top_k and top_k <= SHORT_K)}


def pointers_and_numbers(*values: float | Tensor, absent: float) -> list[float | Tensor | None]:
    """Two kernel arguments for each value: its tensor or None, and its number or `absent`."""
    return [each for value in values for each in ((value, absent) if isinstance(value, Tensor) else (None, value))]

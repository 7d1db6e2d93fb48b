"""The sizes that both back ends share, and how their kernels take a parameter that is a number or a tensor.

These sizes decide which token a seed draws, so none of them is a config parameter: a request must draw the same
tokens whichever back end and config its batch's size selects.
"""

from torch import Tensor

CHUNK = 128  # the tokens that the first kernel sums up in one maximum and one sum
SHORT_K = 128  # up to this top-k, the kept tokens are sorted and drawn from directly
CAPACITY = 2 * SHORT_K  # the most tokens that are ever sorted
MAX_VOCAB = 2**19  # a row's chunks must fit in shared memory


def pointers_and_numbers(*values: float | Tensor, absent: float) -> list[float | Tensor | None]:
    """Two kernel arguments for each value: its tensor or None, and its number or `absent`."""
    return [each for value in values for each in ((value, absent) if isinstance(value, Tensor) else (None, value))]

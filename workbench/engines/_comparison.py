"""Compare an engine's MoE layer with the reference.

The default tolerance reruns the reference 17 times for each case, which for a real layer's weights would take longer
than the whole search. The inputs here are always normal random numbers, so fixed limits can be as tight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..checking import Mismatch, assert_close


class _Limits(NamedTuple):
    """Errors relative to the root mean square of the row's exact values."""

    element: float
    overall: float  # the root mean square of them all


# Between the two products an engine rounds to bf16, and then to fp8. The first rounding tips some values over a
# boundary of the second, which in a row that went through one expert can move the result by a tenth.
_BF16, _FP8 = _Limits(0.05, 0.008), _Limits(0.5, 0.03)
_MIN_ROWS = 32  # with fewer, one such row would decide the overall error


def compare(is_fp8: bool, /, got: dict[str, Tensor], expected: dict[str, Tensor], _inputs: object) -> None:
    limits, exact = _FP8 if is_fp8 else _BF16, expected["result"].float()
    # A token with no expert on this rank must get zeros.
    size = exact.square().mean(1, keepdim=True).sqrt().clamp(min=torch.finfo(torch.float32).tiny)
    result, exact = got["result"] / size, exact / size
    assert_close(result, exact, name="result / (its row's size)", rtol=2**-7, atol=limits.element)
    if (rows := int(exact.any(1).sum())) >= _MIN_ROWS:
        overall = float(((result - exact).square().mean(1).sum() / rows).sqrt())
        if overall > limits.overall:
            raise Mismatch(f"the result is {overall:.1%} off overall, but rounding explains under {limits.overall:.1%}")

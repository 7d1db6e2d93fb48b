"""Compare an MoE layer of a real size with the reference.

The default tolerance reruns the reference 17 times for each case, with a float64 copy of its weights. For a real layer
that takes ten seconds and ten gigabytes. Its sums are long, so their errors are regular enough for fixed limits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from serving_kernels.moe.experts import FP8

from ..checking import Mismatch, assert_close


class _Limits(NamedTuple):
    """Errors relative to the root mean square of the row's exact values."""

    element: float
    overall: float  # the root mean square of them all


# Between the two products a kernel rounds to bf16, and then to fp8. The first rounding tips some values over a
# boundary of the second, which in a row that went through one expert can move the result by 7%.
_BF16, _FP8 = _Limits(0.05, 0.008), _Limits(0.5, 0.03)
# With fewer rows, one such row decides the overall error. The limit then rises by this much over their number's root.
_MANY_ROWS, _FP8_ALLOWANCE = 32, 0.05
_MIN_BYTES = 2**26


def compare_layers(is_fp8: bool, /, got: dict[str, Tensor], expected: dict[str, Tensor], _inputs: object) -> None:
    name = "out" if "out" in got else "result"
    limits, exact = _FP8 if is_fp8 else _BF16, expected[name].float()
    # A token with no expert on this rank must get zeros.
    size = exact.square().mean(1, keepdim=True).sqrt().clamp(min=torch.finfo(torch.float32).tiny)
    result, exact = got[name] / size, exact / size
    assert_close(result, exact, name=f"{name} / (its row's size)", rtol=2**-7, atol=limits.element)
    if rows := int(exact.any(1).sum()):
        overall = float(((result - exact).square().mean(1).sum() / rows).sqrt())
        limit = limits.overall + (_FP8_ALLOWANCE / rows**0.5 if is_fp8 and rows < _MANY_ROWS else 0)
        if overall > limit:
            raise Mismatch(f"the result is {overall:.2%} off overall, but rounding explains under {limit:.2%}")


def compare_if_large(got: dict[str, Tensor], expected: dict[str, Tensor], inputs: dict[str, Any]) -> Any:
    """A small case, such as any of the edge cases, gets the default tolerance. So does one that counts the load."""
    experts = inputs["experts"]
    if experts.gate_up.nbytes < _MIN_BYTES or len(got) > 1:
        return NotImplemented
    return compare_layers(experts.gate_up.dtype == FP8, got, expected, inputs)

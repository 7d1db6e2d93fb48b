"""Find an error that is too small to show in any one element, but has the same direction in most."""

import math
from dataclasses import dataclass

import torch

from ._comparison import typical

_MAX_ELEMENTS = 2**21
_MIN_DISTINCT_VALUES = 32
_MIN_ROWS = 4
_STANDARD_ERRORS = 5
# Truncating in place of rounding shifts results by 0.36 of the dtype's epsilon on average.
_MIN_SHARE_OF_EPSILON = 0.18
# Approximate instructions and tensor cores lean by about 1e-5 in fp32.
_MIN_BIAS = 4e-5


@dataclass(frozen=True)
class Bias:
    """The mean error, relative to the mean size. `of_size` is measured away from zero, and otherwise upward."""

    value: float
    standard_error: float
    of_size: bool

    def __str__(self) -> str:
        if not self.of_size:
            direction = "high" if self.value > 0 else "low"
            return f"too {direction} on average, by {100 * abs(self.value):.2g}% of their size: a term is off"
        cause = "a scale is off" if self.value > 0 else "the kernel truncates where it should round, or a scale is off"
        return f"{100 * abs(self.value):.2g}% too {'large' if self.value > 0 else 'small'} on average: {cause}"


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix, of evenly spaced rows if all of them would be too many."""
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    return rows[:: max(1, rows.numel() // _MAX_ELEMENTS), :_MAX_ELEMENTS]


def biases(got: torch.Tensor, exact: torch.Tensor) -> tuple[Bias, Bias]:
    """`got` is compared with the correctly rounded result, so that the last rounding adds no noise."""
    got, exact = _rows(got), _rows(exact).double()
    usable = exact.isfinite() & got.isfinite() & (exact.abs() >= torch.finfo(got.dtype).tiny)
    size = torch.where(usable, exact.abs(), 0)
    # No element counts for more than a typical one, or a few outliers would decide.
    weight = torch.where(usable, 1 / size.maximum(typical(size)), 0)
    error = torch.where(usable, got.double() - exact.to(got.dtype).double(), 0) * weight
    total = float((size * weight).sum()) or 1.0

    def bias(terms: torch.Tensor, of_size: bool) -> Bias:
        spread = float(terms.std(correction=0)) * math.sqrt(terms.numel())
        if len(terms) >= _MIN_ROWS:  # a row's elements may share one error, such as that of its norm
            spread = max(spread, float(terms.sum(1).std()) * math.sqrt(len(terms)))
        return Bias(float(terms.sum()) / total, spread / total, of_size)

    return bias(error * exact.sign().nan_to_num(0), True), bias(error, False)


def significant_bias(got: torch.Tensor, exact: torch.Tensor, allowed: tuple[float, float] = (0, 0)) -> Bias | None:
    """`allowed` is how much of each kind of bias the reference's own arithmetic can explain."""
    if got.numel() < _MIN_DISTINCT_VALUES:
        return None
    floor = max(_MIN_SHARE_OF_EPSILON * torch.finfo(got.dtype).eps, _MIN_BIAS)
    for bias, explained in zip(biases(got, exact), allowed, strict=True):
        is_large = abs(bias.value) > explained + max(floor, _STANDARD_ERRORS * bias.standard_error)
        # Equal values round alike, so they are one piece of evidence however many they are.
        if is_large and len(_rows(exact).unique()) >= _MIN_DISTINCT_VALUES:
            return bias
    return None

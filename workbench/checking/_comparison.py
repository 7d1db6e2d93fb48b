"""Element-by-element comparison, with tolerances as tight as the dtype allows."""

import torch

from ..declaring import marker_value
from ._mismatch import Mismatch, at_elements
from ._rounding import NEAR_BOUNDARY, is_fp8

# The error that fp32 arithmetic may make in a long sum or an approximate exp, relative to a typical element.
_FP32_ERROR = 1e-5
_FP64_ERROR = 1e-12
_MIN_ROW_LENGTH = 16  # a shorter row has too few elements to estimate a typical magnitude
# A comparison makes several float64 copies, so a large tensor is compared in blocks.
_MAX_ELEMENTS_AT_ONCE = 2**25


def assert_close(
    got: torch.Tensor,
    expected: torch.Tensor,
    *,
    name: str = "result",
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `Mismatch` unless `got` equals `expected`, which may be of higher precision.

    An element may be off by `rtol` of its value plus `atol`. Infinities and NaNs must match. By default integers must
    be equal, fp8 must be correctly rounded, and for other floats `rtol` is the dtype's epsilon (at least 1e-5) and
    `atol` is 1e-5 of a typical element of the row.
    """
    if got.shape != expected.shape:
        raise Mismatch(f"{name} has shape {list(got.shape)} but should have {list(expected.shape)}", output=name)
    raise_if_wrong(name, wrong_elements(got, expected, rtol, atol), got, expected)


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """torch can neither compare fp8 nor promote it."""
    return tensor.float() if is_fp8(tensor.dtype) else tensor


def same_elements(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    got, expected = comparable(got), comparable(expected)
    return (got == expected) | (got.isnan() & expected.isnan())


def wrong_elements(
    got: torch.Tensor, expected: torch.Tensor, rtol: float | None = None, atol: float | None = None
) -> torch.Tensor:
    if got.is_complex():
        return wrong_elements(torch.view_as_real(got), torch.view_as_real(expected), rtol, atol).any(-1)
    if not got.is_floating_point():
        if not (rtol or atol):
            return got != expected
        return (got != expected) & (
            (got.double() - expected).abs() > (atol or 0) + (rtol or 0) * expected.double().abs()
        )
    if is_fp8(got.dtype) and rtol is None and atol is None:
        low, high = ((expected.double() * (1 + side * NEAR_BOUNDARY)).to(got.dtype) for side in (-1, 1))
        return ~(same_elements(got, low) | same_elements(got, high))
    if got.numel() <= _MAX_ELEMENTS_AT_ONCE or got.shape[-1] < _MIN_ROW_LENGTH:
        return _wrong_floats(got, expected, rtol, atol)
    width = got.shape[-1]
    blocks = (t.reshape(-1, width).split(max(1, _MAX_ELEMENTS_AT_ONCE // width)) for t in (got, expected))
    return torch.cat([_wrong_floats(a, b, rtol, atol) for a, b in zip(*blocks, strict=True)]).view(got.shape)


def _wrong_floats(got: torch.Tensor, expected: torch.Tensor, rtol: float | None, atol: float | None) -> torch.Tensor:
    wide, exact = got.double(), expected.double()
    bound = plain_bound(exact, got.dtype, rtol, atol)
    # The first test also accepts an infinity where the exact value overflows the dtype.
    return ~(same_elements(wide, exact.to(got.dtype).double()) | ((wide - exact).abs() <= bound))


def plain_bound(
    exact: torch.Tensor, dtype: torch.dtype, rtol: float | None = None, atol: float | None = None
) -> torch.Tensor:
    """The error allowed to a kernel that computes in fp32 and rounds its result once or twice."""
    limits, size = torch.finfo(dtype), exact.nan_to_num(0, 0, 0).abs()
    arithmetic = _FP64_ERROR if dtype == torch.float64 else _FP32_ERROR
    slack = typical(size) * arithmetic + limits.tiny * max(limits.eps, limits.bits > 16) if atol is None else atol
    return size * (max(limits.eps, arithmetic) if rtol is None else rtol) + slack


def typical(size: torch.Tensor) -> torch.Tensor:
    """The typical magnitude of each row's elements, which is the scale of the error that cancellation may cause.

    It is a geometric mean, so that an outlier does not loosen the tolerance of its neighbours. It leaves out the
    largest value, which may be a mask's -1e9 repeated many times. Short rows are pooled into one.
    """
    rows = size if size.dim() and size.shape[-1] >= _MIN_ROW_LENGTH else size.reshape(1, -1)
    if not rows.numel():
        return size
    ordinary = (rows > 0) & (rows < 0.99 * rows.amax(-1, keepdim=True))
    logs = torch.where(ordinary, rows, 1).log_().sum(-1, keepdim=True) / ordinary.sum(-1, keepdim=True)
    magnitude = 2 * logs.exp().nan_to_num(0)  # for normal data, about the standard deviation
    return magnitude if rows is size else magnitude.squeeze()


def raise_if_wrong(name: str, wrong: torch.Tensor, got: torch.Tensor, expected: torch.Tensor, cause: str = "") -> None:
    """`cause` is given only if the wrong values themselves suggest none."""
    if wrong.any():
        hint = _hint(comparable(got)[wrong], comparable(expected)[wrong], got.dtype)
        raise at_elements(name, wrong, got, expected, hint or cause)


def _hint(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> str:
    for second in (False, True):
        marker = torch.tensor(marker_value(dtype, second), device=got.device).to(dtype)
        if dtype != torch.bool and same_elements(got, marker).all():
            return (
                ": they were never written (they still hold the marker that the check put there), "
                "or were computed from unwritten memory"
            )
    if got.is_floating_point() and not is_fp8(dtype) and len(got) > 3:
        if not got.any():
            return ", and all of those are 0"
        ratios = got.double() / expected.double()
        factor = float(ratios.median())
        if abs(factor - 1) > 0.05 and ((ratios - factor).abs() <= 0.02 * abs(factor)).all():
            return f", each by a factor of about {factor:.3g}"
    return ""

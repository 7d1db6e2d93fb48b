"""The default tolerance: how far from the exact result the reference's arithmetic lets an honest kernel be.

Most results are within the plain bound of one rounding, and need nothing more. For the rest, such as attention or a
long product, the reference is run several times with random rounding errors, and the kernel's must be like those.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..common import is_out_of_memory, tensors_in
from ..declaring import Inputs, Op
from ._bias import Bias, biases, significant_bias
from ._comparison import comparable, plain_bound, raise_if_wrong, same_elements, typical, wrong_elements
from ._mismatch import Mismatch, at_elements
from ._rounding import FP8_BLOCK, Arithmetic, Shadowed, is_fp8

Outputs = dict[str, torch.Tensor]

_SAMPLES = 16
# In standard deviations of the samples. One element in billions of an honest result is this far out.
_MAX_ERROR = 8.0
# A released attention kernel that rounds a few more values than it must reaches 1.4.
_MAX_RMS_ERROR = 1.7
_MAX_BIAS = 3.0
_KEPT_ERRORS = 2**16  # of each sample
# A 16-bit scale can be this far off. Quantised values that lean further have the wrong one.
_MAX_QUANTISED_BIAS = 2.0**-8
# An error of this share of the output's largest value is never one of rounding. The samples then serve only to leave
# the honest errors out of the message, which is not worth their time for a large output.
_GROSS_ERROR = 0.25
_MAX_ELEMENTS_TO_EXPLAIN = 2**20


class _Spread(NamedTuple):
    """The root mean square, over the samples, of each element's error and of the two kinds of bias.

    `errors` has a row for each sample, with its errors at the elements that `_some` picks.
    """

    deviation: torch.Tensor
    bias: tuple[float, ...]
    errors: torch.Tensor


class _Fault(NamedTuple):
    wrong: torch.Tensor | None  # None if only the errors as a whole are wrong
    problem: str = ""


class Tolerance:
    """`reference` computes the outputs from a fresh copy of the inputs. `native` is what it gave."""

    def __init__(self, op: Op, inputs: Inputs, reference: Callable[[], Outputs], native: Outputs) -> None:
        self._reference, self._native = reference, native
        dtypes = {tensor.dtype for tensor in tensors_in([inputs, native]).values() if tensor.is_floating_point()}
        given = {tensor.dtype for tensor in tensors_in(inputs).values()}
        self._arithmetic = Arithmetic(
            operand_step=max((torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize == 2), default=0.0),
            allow_tf32=op.allow_tf32,
            fp8_terms=math.inf if op.allow_fp8_accumulation else FP8_BLOCK * any(map(is_fp8, given)),
        )
        self._spreads: dict[Arithmetic, dict[str, _Spread]] = {}

    def verify(self, name: str, got: torch.Tensor, precise: torch.Tensor, differs: torch.Tensor) -> None:
        """`differs` marks the elements that are not the same as the reference's."""
        if not got.is_floating_point() or is_fp8(got.dtype):
            return self._verify_quantised(name, got, precise, differs)
        wrong = differs & wrong_elements(got, precise)
        if not wrong.any() and significant_bias(got, precise) is None:
            return
        gross = _gross_errors(got, precise, wrong)
        if (gross.any() and got.numel() > _MAX_ELEMENTS_TO_EXPLAIN) or not self._can_model(name):
            raise_if_wrong(name, wrong, got, precise)
            return
        fault = self._fault(name, got, wrong, self._arithmetic)
        if gross.any():
            raise_if_wrong(name, gross if fault is None or fault.wrong is None else gross | fault.wrong, got, precise)
        if fault is not None:
            cause = self._missing_option(name, got, wrong)
            if fault.wrong is None:
                raise Mismatch(f"the elements of {name} are {fault.problem}{cause}", output=name)
            if cause:
                raise at_elements(name, fault.wrong, got, self._exact[0][name], cause)
            raise_if_wrong(name, fault.wrong, got, self._exact[0][name], self._likely_cause(name, got))

    @functools.cached_property
    def _exact(self) -> tuple[Outputs, bool]:
        """The outputs without any rounding but that of quantising, and whether the reference quantises."""
        mode = Shadowed(self._arithmetic)
        return mode.run(self._reference), mode.quantises

    def _can_model(self, name: str) -> bool:
        """False if the reference does what the shadows cannot follow, such as launch a kernel of its own."""
        try:
            self._spread(self._arithmetic)
            native = self._native[name]
            return self._fault(name, native, torch.ones_like(native, dtype=torch.bool), self._arithmetic) is None
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):  # the plain bound would call a right result wrong
                raise
            return False

    def _spread(self, arithmetic: Arithmetic) -> dict[str, _Spread]:
        if arithmetic not in self._spreads:
            exact = {name: t for name, t in self._exact[0].items() if t.is_floating_point() and t.numel()}
            squares = {name: torch.zeros_like(values) for name, values in exact.items()}
            leanings: dict[str, list[list[float]]] = {name: [] for name in exact}
            errors: dict[str, list[torch.Tensor]] = {name: [] for name in exact}
            for seed in range(_SAMPLES):
                sample = Shadowed(arithmetic, seed).run(self._reference)
                for name, values in exact.items():
                    error = (sample[name] - values).nan_to_num(0, 0, 0)
                    squares[name] += error.square()
                    errors[name].append(_some(error))
                    leanings[name].append([bias.value for bias in biases(sample[name], values)])
            self._spreads[arithmetic] = {
                name: _Spread(
                    (squares[name] / _SAMPLES).sqrt(),
                    tuple(_rms(torch.tensor(leanings[name]).T).tolist()),
                    torch.stack(errors[name]),
                )
                for name in exact
            }
        return self._spreads[arithmetic]

    def _fault(self, name: str, got: torch.Tensor, suspect: torch.Tensor, arithmetic: Arithmetic) -> _Fault | None:
        exact, spread = self._exact[0][name], self._spread(arithmetic)[name]
        error, plain = (got.double() - exact).abs(), plain_bound(exact, got.dtype)
        is_near = (error <= plain + _MAX_ERROR * spread.deviation) | same_elements(got, exact.to(got.dtype))
        if (wrong := suspect & ~is_near & (exact.isfinite() | ~same_elements(got, self._native[name]))).any():
            return _Fault(wrong)
        # The reference may round with a bias of its own, which a kernel is free to share.
        own = biases(self._native[name], exact)
        allowed = [abs(bias.value) + _MAX_BIAS * sampled for bias, sampled in zip(own, spread.bias, strict=True)]
        if bias := significant_bias(got, exact, (allowed[0], allowed[1])):
            return _Fault(None, str(bias))
        # The last rounding has a deviation of at most 0.29 of the plain bound.
        expected = (spread.deviation.square() + (0.29 * plain).square()).sqrt()
        rms = float(_rms((error / expected).nan_to_num(0, 0, 0).flatten()))
        # If the elements are few, or share their errors, then the samples' own figures vary, and so may the kernel's.
        variation = float(_rms((spread.errors / _some(expected)).nan_to_num(0, 0, 0)).std())
        if rms > _MAX_RMS_ERROR * (1 + 3 * variation):
            cause = "an accumulator is too narrow, or a term is missing"
            return _Fault(None, f"{rms:.1f} times as far off as rounding explains: {cause}")
        return None

    def _missing_option(self, name: str, got: torch.Tensor, suspect: torch.Tensor) -> str:
        """Names the option with which the result would have passed, if there is one."""
        options = {}
        if not self._arithmetic.allow_tf32:
            advice = "TF32, the default of tl.dot on fp32. Pass it input_precision='ieee', or declare allow_tf32=True"
            options[advice] = dataclasses.replace(self._arithmetic, allow_tf32=True)
        if self._arithmetic.fp8_terms == FP8_BLOCK:
            advice = (
                "the short accumulator of fp8 tensor cores. Pass tl.dot max_num_imprecise_acc=128, "
                "or declare allow_fp8_accumulation=True"
            )
            options[advice] = dataclasses.replace(self._arithmetic, fp8_terms=math.inf)
        passing = (advice for advice, other in options.items() if self._fault(name, got, suspect, other) is None)
        return next((f". The errors are like those of {advice}" for advice in passing), "")

    def _likely_cause(self, name: str, got: torch.Tensor) -> str:
        exact = self._exact[0][name]
        if bias := significant_bias(got, exact):
            return f". All are {bias}"
        size = exact.nan_to_num(0, 0, 0).abs()
        relative = ((got.double() - exact) / size.maximum(typical(size))).nan_to_num(0, 0, 0)
        if (rms := float(relative.square().mean().sqrt())) < 0.05 and relative.abs().max() < 20 * rms:
            return (
                f". The errors are small ({100 * rms:.2g}% of a typical element): an accumulator or an "
                "intermediate value is narrower than the reference's, or a small term is missing. "
                "If that is intended, give the op an rtol or atol"
            )
        return ""

    @functools.cached_property
    def _quantised_range(self) -> list[Outputs]:
        """The outputs when every value near a rounding boundary goes down, and when every one goes up."""
        try:
            exact, quantises = self._exact
            return (
                [exact, *(Shadowed(self._arithmetic, lean=n).run(self._reference) for n in (-1, 1))]
                if quantises
                else []
            )
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            return []

    def _verify_quantised(self, name: str, got: torch.Tensor, precise: torch.Tensor, differs: torch.Tensor) -> None:
        wrong, native, cause = differs & wrong_elements(got, precise), self._native[name], ""
        if wrong.any() and got.dtype != torch.bool and (runs := self._quantised_range):
            values = comparable(got).double()
            ends = torch.stack([comparable(run[name]).double() for run in (self._native, *runs)])
            # Values that are packed into one integer are not ordered, so only neighbouring steps count as a range.
            is_between = (ends.amin(0) <= values) & (values <= ends.amax(0)) & (_steps(got, native) <= 1)
            excused = is_between | _has_parts_of(got, [run[name] for run in (self._native, *runs)])
            wrong &= ~excused
            if not wrong.any() and (bias := _shared_bias(values, ends[:2])):
                raise Mismatch(f"the elements of {name} are {bias}", output=name)
            if (_steps(got, native)[wrong] <= 1).all():
                is_shrunk = (values.abs() < ends[0].abs())[wrong].double().mean() > 0.95
                cause = ". Each is one step off, though it is not near a rounding boundary: "
                cause += (
                    "the kernel truncates, or its scale is off" if is_shrunk else "its scale or its rounding differs"
                )
        raise_if_wrong(name, wrong, got, native if is_fp8(got.dtype) else precise, cause)


def _some(values: torch.Tensor) -> torch.Tensor:
    return values.flatten()[:: values.numel() // _KEPT_ERRORS | 1].clone()


def _rms(values: torch.Tensor) -> torch.Tensor:
    return values.square().mean(-1).sqrt()


def _has_parts_of(got: torch.Tensor, candidates: list[torch.Tensor]) -> torch.Tensor:
    """Whether each 4 bits of an integer are those of some candidate, since it may be several values packed together."""
    if got.is_floating_point():
        return torch.stack([same_elements(got, each) for each in candidates]).any(0)
    differences = torch.stack([got.long() ^ each.long() for each in candidates])
    return torch.stack([(differences >> shift & 15 == 0).any(0) for shift in range(0, 8 * got.itemsize, 4)]).all(0)


def _shared_bias(values: torch.Tensor, references: torch.Tensor) -> Bias | None:
    """How quantised values lean, if they do so against every one of the references."""
    least = min((biases(values, each)[0] for each in references), key=lambda bias: abs(bias.value))
    return least if abs(least.value) > max(_MAX_QUANTISED_BIAS, 5 * least.standard_error) else None


def _steps(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """How many representable values apart they are. An fp8 value's bits, without the sign, count its steps from 0."""
    if not is_fp8(got.dtype):
        return (got.double() - expected.double()).abs()
    first, second = ((t.view(torch.uint8) & 127) * t.float().sign().nan_to_num(1) for t in (got, expected))
    return (first - second).abs()


def _gross_errors(got: torch.Tensor, precise: torch.Tensor, wrong: torch.Tensor) -> torch.Tensor:
    gross = torch.zeros_like(wrong)
    errors = (got[wrong].double() - precise[wrong].double()).abs()
    gross[wrong] = ~(errors <= _GROSS_ERROR * precise.nan_to_num(0, 0, 0).abs().max())
    return gross

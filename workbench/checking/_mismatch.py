"""The error for a wrong result, which says where the wrong elements are and what pattern they form."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from ..common import dispatch

_MAP_SIZE = (12, 64)


@dataclass(eq=False)
class Mismatch(AssertionError):
    """Raised when an implementation differs from its reference, writes where it must not, or crashes its process.

    `variant` names the run that failed, such as "padded rows". If elements are wrong, `index` is the first of them and
    `pattern` describes where they lie. `error_map` holds the fraction that is wrong in each patch of the output, viewed
    as a matrix whose columns are the last dimension.
    """

    problem: str
    output: str | None = None
    index: tuple[int, ...] | None = None
    pattern: str | None = None
    shape: tuple[int, ...] = ()
    error_map: list[list[float]] = field(default_factory=list)
    impl: str | None = None
    case: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    variant: str | None = None
    out_of_bounds: bool = False

    _hides_traceback = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Mismatch, (self.problem,), vars(self)

    def __str__(self) -> str:
        return dispatch("text", self)

    def _repr_html_(self) -> str:
        return dispatch("page", self).html()

    def plot(self) -> Any:
        """Draw the error map as a plotly figure."""
        return dispatch("plot", self)


def at_elements(name: str, wrong: torch.Tensor, got: torch.Tensor, expected: torch.Tensor, hint: str = "") -> Mismatch:
    first = wrong.flatten().to(torch.uint8).argmax()
    index = tuple(int(i) for i in torch.unravel_index(first.cpu(), wrong.shape)) if wrong.dim() else ()
    matrix = wrong.reshape(-1, wrong.shape[-1] if wrong.dim() else 1)
    size = tuple(min(actual, limit) for actual, limit in zip(matrix.shape, _MAP_SIZE, strict=True))
    return Mismatch(
        f"{name}{list(index) or ''} is {_formatted(got[index])} but should be {_formatted(expected[index])}; "
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong{hint}",
        output=name,
        index=index,
        pattern=_pattern(matrix),
        shape=tuple(matrix.shape),
        error_map=F.adaptive_avg_pool2d(matrix[None].float(), size)[0].tolist(),  # type: ignore[arg-type]
    )


def _formatted(element: torch.Tensor) -> str:
    return f"{element.item():.7g}" if element.is_floating_point() else str(element.item())


def _pattern(wrong: torch.Tensor) -> str:
    rows, columns = wrong.any(1), wrong.any(0)
    # A few elements may be right by chance, so a block counts as filled when 80% of it is wrong.
    filled = int(wrong.sum()) >= 0.8 * int(rows.sum()) * int(columns.sum())
    parts = [_describe(hit, noun) for hit, noun in ((columns, "column"), (rows, "row")) if not hit.all()]
    if not parts:
        return "everywhere" if filled else "scattered"
    return " of ".join(parts) if filled else f"scattered over {' of '.join(parts)}"


def _describe(hit: torch.Tensor, noun: str) -> str:
    positions = hit.nonzero()[:, 0]
    count, first, last = len(positions), int(positions[0]), int(positions[-1])
    at_end, steps = last == len(hit) - 1, positions.diff().unique().tolist()
    if count == 1:
        return f"the last {noun}" if at_end else f"the first {noun}" if first == 0 else f"{noun} {first}"
    if steps == [1] and at_end:
        return f"every {noun} after the first" if first == 1 else f"the last {count} {noun}s (from {first})"
    if steps == [1]:
        return f"{noun}s {first} to {last}"
    if len(steps) == 1 and count > 2:
        return f"one {noun} in {steps[0]} from {first}"
    return f"{count} {noun}s between {first} and {last}"

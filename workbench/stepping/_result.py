"""The steps of one program, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common import Shown, live_view, perform

# Stands for the tensor of pointers that belong to no one argument. Their offsets are then addresses.
OTHER_MEMORY = "other memory"


@dataclass(frozen=True, eq=False)
class Pointers:
    """`offsets` count elements of the argument `tensor` from its first."""

    tensor: str
    offsets: np.ndarray


@dataclass(frozen=True, eq=False)
class Access(Pointers):
    """`kind` is "load", "store" or "update" (an atomic). `mask` is False where it was masked off."""

    kind: str
    mask: np.ndarray


@dataclass(frozen=True, eq=False)
class Step:
    """A statement that has just run, or that is about to enter the helper `calls`.

    `values` holds the function's variables: arrays (bf16 and fp8 as fp32), `Pointers`, or constants. A tuple's items
    have entries of their own. `dtypes` has each array's type, and `changed` the variables that this step set.
    """

    function: str
    line: int
    last_line: int
    source: str
    callers: tuple[str, ...]
    values: dict[str, Any] = dataclasses.field(repr=False)
    dtypes: dict[str, str] = dataclasses.field(repr=False)
    changed: tuple[str, ...]
    accesses: tuple[Access, ...] = dataclasses.field(repr=False)
    calls: str | None = None


@dataclass(frozen=True)
class Source:
    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Shown):
    """`fault` says what stopped the program at its last step, and `cut` why later steps are missing.

    `launches` names the kernels that the call launched, up to this one. `position` is the step shown.
    """

    kernel: str
    program: tuple[int, ...]
    grid: tuple[int, ...]
    steps: list[Step]
    sources: dict[str, Source]
    tensors: dict[str, Layout]
    fault: str | None = None
    cut: str | None = None
    launches: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    position: int | None = None

    def at(self, step: int | str) -> "Trace":
        """The same trace, shown at a step: by its index, or the first whose statement contains that text."""
        if isinstance(step, str):
            found = (i for i, each in enumerate(self.steps) if step in each.source and not each.calls)
            if (position := next(found, None)) is None:
                raise ValueError(f"no statement that ran contains {step!r}")
            return dataclasses.replace(self, position=position)
        if not -len(self.steps) <= step < len(self.steps):
            raise IndexError(f"step is {step} but the trace has {len(self.steps)} steps")
        return dataclasses.replace(self, position=step % len(self.steps))

    @property
    def step(self) -> Step:
        """The one that `at` chose, or else the last."""
        return self.steps[-1 if self.position is None else self.position]

    def widget(self) -> Any:
        """The slider and its views, which a notebook shows by itself."""
        return perform("widget", self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Beside the text and the HTML, which remain for a saved notebook."""
        return live_view(self.widget())

"""The steps of one program, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common import Displayable, dispatch, live_view

# The `tensor` of pointers that do not all point into one argument. Their offsets are then addresses.
OTHER_MEMORY = "other memory"


@dataclass(frozen=True, eq=False)
class Pointers:
    """Pointers into the argument named `tensor`. `offsets` are in elements, counted from its first element."""

    tensor: str
    offsets: np.ndarray


@dataclass(frozen=True, eq=False)
class Access(Pointers):
    """A memory access. `kind` is "load", "store" or "update" (an atomic), and `mask` is False where masked off."""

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
    """The source lines of a traced function, and the number of the first one in its file."""

    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """The shape, strides and dtype of a tensor argument."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Displayable):
    """The result of `trace`: the steps of one program, with their values and memory accesses.

    `fault` is the error that stopped the program at its last step, and `cut` is the reason why later steps are missing.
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
        """Return the same trace shown at a step, given by its index or by text that its statement contains."""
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
        """The step that `at` selected, or else the last one."""
        return self.steps[-1 if self.position is None else self.position]

    def widget(self) -> Any:
        """Build the widget with a slider over the steps. A notebook displays it automatically."""
        return dispatch("widget", self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Add the widget to the text and the HTML, which are what a saved notebook keeps."""
        return live_view(self.widget())

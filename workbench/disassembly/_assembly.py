"""The compiled kernels of one call, and the difference between two calls, as plain data."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..common import Displayable
from ._diff import Change, KernelDiff, compare_kernels
from ._result import FORMS, Kernel, Line


@dataclass(frozen=True, repr=False)
class Assembly(Displayable):
    """The result of `assembly`: one compiled kernel for each launch.

    If there is only one launch, its kernel's fields can be read directly, as in `.registers` or `.loads`.
    """

    name: str
    arch: str
    case: dict[str, Any]
    config: dict[str, Any]
    kernels: tuple[Kernel, ...]
    _forms: tuple[str, ...] = FORMS
    _is_excerpt: bool = False

    def __getattr__(self, name: str) -> Any:
        if name not in Kernel.__dataclass_fields__:
            raise AttributeError(f"an Assembly has no {name!r}")
        if len(self.kernels) > 1:
            names = ", ".join(kernel.name for kernel in self.kernels)
            raise AttributeError(f"{self.name} launches {names}: choose one, as in .kernels[0].{name}")
        return getattr(self.kernels[0], name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(Kernel.__dataclass_fields__ if len(self.kernels) == 1 else ())]

    def at(self, *lines: str | int, forms: str | Sequence[str] = FORMS) -> "Assembly":
        """Return an excerpt with only the lines that contain one of these texts or have one of these numbers.

        The excerpt shows their instructions, in the `forms` chosen from "ir", "ptx" and "sass". Totals such as
        `instructions` still describe the whole kernel.
        """
        forms = [forms] if isinstance(forms, str) else list(forms)
        if not forms or not set(forms) <= set(FORMS):
            raise ValueError(f"forms is {forms} but must be some of {list(FORMS)}")
        for wanted in lines:
            if not isinstance(wanted, (str, int)):
                raise TypeError(f"got {wanted!r}, but need a piece of source text or a line number")
            if not any(_matches(line, [wanted]) for kernel in self.kernels for line in kernel.lines):
                raise ValueError(f"no line of {self.name} that was compiled matches {wanted!r}")
        kernels = tuple(
            dataclasses.replace(kernel, lines=tuple(line for line in kernel.lines if _matches(line, lines)))
            for kernel in self.kernels
        )
        shown = tuple(form for form in FORMS if form in forms)
        return dataclasses.replace(self, kernels=kernels, _forms=shown, _is_excerpt=True)

    def diff(self, other: "Assembly") -> "AssemblyDiff":
        """Compare with another assembly: the totals of both, and the source lines whose SASS opcodes differ."""
        if not isinstance(other, Assembly):
            raise TypeError(f"other is {type(other).__name__} but must be a result of wb.assembly")
        return AssemblyDiff(self, other, compare_kernels(self.kernels, other.kernels))


@dataclass(frozen=True, repr=False)
class AssemblyDiff(Displayable):
    """The result of `Assembly.diff`: two assemblies, and their differences for each launch."""

    before: Assembly
    after: Assembly
    kernels: tuple[KernelDiff, ...]

    @property
    def changes(self) -> tuple[Change, ...]:
        """The source lines whose opcodes differ, over all kernels."""
        return tuple(change for kernel in self.kernels for change in kernel.changes)


def _matches(line: Line, wanted: Sequence[str | int]) -> bool:
    return not wanted or any(each in line.text if isinstance(each, str) else each == line.number for each in wanted)

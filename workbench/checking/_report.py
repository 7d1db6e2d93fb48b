"""The report of a check that found no mismatch: what was run, and what was not."""

from dataclasses import dataclass, field
from typing import Any

from ..common import Displayable


@dataclass(frozen=True)
class Outcome:
    """What happened to one implementation on one case.

    `status` is "passed", "compiled" (it needs a GPU to run), "unsupported", "too large" or "missing". `refused` maps
    each variant that the implementation declined, such as "padded rows", to its reason. For a random op, `draws` is the
    number of draws whose frequencies were tested.
    """

    impl: str
    case: dict[str, Any]
    status: str
    reason: str = ""
    refused: dict[str, str] = field(default_factory=dict)
    interpreted: bool = False
    notes: list[str] = field(default_factory=list)
    draws: int = 0


@dataclass(frozen=True, repr=False)
class CheckReport(Displayable):
    """The result of `check`: an outcome per implementation and case. `card` is the GPU's name, or None on a CPU.

    It is true in an `assert` only if something ran.
    """

    op: str
    card: str | None
    outcomes: list[Outcome]
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed > 0

    @property
    def passed(self) -> int:
        """The number of (implementation, case) pairs that ran and matched the reference."""
        return sum(outcome.status == "passed" for outcome in self.outcomes)

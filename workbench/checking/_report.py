"""What a check that found nothing wrong did, and did not, run."""

from dataclasses import dataclass, field
from typing import Any

from ..common import Shown


@dataclass(frozen=True)
class Outcome:
    """`status` is "passed", "compiled" (CUDA without a GPU), "unsupported", "too large" or "missing"."""

    impl: str
    case: dict[str, Any]
    status: str
    reason: str = ""
    refused: dict[str, str] = field(default_factory=dict)
    interpreted: bool = False


@dataclass(frozen=True, repr=False)
class CheckReport(Shown):
    """`card` is None where the kernels ran in the interpreter."""

    op: str
    card: str | None
    outcomes: list[Outcome]
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> int:
        """How many pairs of implementation and case ran and matched."""
        return sum(outcome.status == "passed" for outcome in self.outcomes)

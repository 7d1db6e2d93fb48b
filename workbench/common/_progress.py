"""How long-running work reports to whoever is watching."""

from typing import Any


class Progress:
    """Ignores it. `views` has one that draws a bar."""

    def expect(self, steps: int) -> None:
        """That many more steps are to come."""

    def advance(self) -> None:
        """One step is done."""

    def note(self, trial: Any) -> None:
        """A sweep has listed this trial, or has its first result."""

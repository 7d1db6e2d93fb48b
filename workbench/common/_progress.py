"""The interface through which long-running work reports its progress."""

from typing import Any


class Progress:
    """Receives progress reports and ignores them. `views` has a subclass that draws a bar."""

    def expect(self, steps: int) -> None:
        """Add `steps` to the total."""

    def advance(self) -> None:
        """Count one step as done."""

    def note(self, trial: Any) -> None:
        """Receive a trial when a sweep plans it, and again when it has its first result."""

"""How long-running work reports to whoever is watching."""


class Progress:
    """Ignores it. `views` has one that draws a bar."""

    def expect(self, steps: int) -> None:
        """That many more steps are to come."""

    def advance(self) -> None:
        """One step is done."""

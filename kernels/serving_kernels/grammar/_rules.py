"""EBNF rules that we write ourselves."""

import json


class Rules(dict[str, str]):
    """The body of each rule, by its name."""

    def add(self, body: str) -> str:
        name = f"string_{len(self)}"
        self[name] = body
        return name

    def reserve(self) -> str:
        """Return the name for a rule whose body is set later."""
        return self.add('""')


def macro(regex: str) -> str:
    """The body of a rule that xgrammar compiles to one automaton."""
    return f"Regex({json.dumps(regex)})"

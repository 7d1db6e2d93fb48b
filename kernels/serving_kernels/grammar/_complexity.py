"""An estimate of how much work a grammar is to compile, so that a huge one is refused before that work starts."""

import collections
import re

from ._limits import CLASS, STRING

RULE = 10  # a subschema, or one position of a string with a length limit
CHARACTER_CLASS = 50  # in a regex or EBNF; the compiler tries much of the vocabulary against each one

_CLASSES = {
    "regex": re.compile(rf"(?P<class>{CLASS}|\.|\\[dDsSwW])|\\.", re.DOTALL),
    "ebnf": re.compile(rf"\#[^\r\n]*|{STRING}|(?P<class>{CLASS})", re.DOTALL),
}


class Complexity:
    """A running total for one grammar, which raises ValueError as soon as it passes the limit."""

    def __init__(self, kind: str, limit: int) -> None:
        self._kind, self._limit, self._total = kind, limit, 0
        self._causes: collections.Counter[str] = collections.Counter()

    def add(self, amount: int, cause: str) -> None:
        self._total += amount
        self._causes[cause] += amount
        if self._total > self._limit:
            raise ValueError(
                f"{self._kind} has a complexity of at least {self._total}, mostly from its "
                f"{self._causes.most_common(1)[0][0]}, but the limit is {self._limit}: simplify it, or give "
                "GrammarCache a larger max_complexity"
            )

    def add_text(self, text: str) -> None:
        """Count a whole regex or EBNF grammar."""
        self.add(len(text), "length")
        classes = sum(token.lastgroup == "class" for token in _CLASSES[self._kind].finditer(text))
        self.add(classes * CHARACTER_CLASS, "character classes")

"""The part of rewriting a schema that concerns strings and numbers."""

import math
from fractions import Fraction
from typing import Any

from . import _formats
from ._complexity import RULE, Complexity
from ._endings import MAX_SHORTEST
from ._keywords import BOUNDS, Keywords
from ._patterns import Pattern, UnsupportedPatternError
from ._strings import StringRules

_MAX_MULTIPLE, _MAX_MULTIPLES_RANGE = 1024, 10_000  # xgrammar drops `multipleOf` beyond these
_MAX_LENGTH = 2**31 - 1  # xgrammar counts repetitions in 32 bits, and no output is that long
_MAX_BOUND = 2**53  # xgrammar reads a number's bounds as doubles
_MAX_EXCLUSIVE_BOUND = 10**9  # beyond this, a parser can round the sixth decimal away and land on the bound
_BOUND_COMPLEXITY = 5 * RULE


def integer(keywords: Keywords, complexity: Complexity) -> dict[str, Any]:
    result = _bounds(keywords, complexity)
    lows = [math.ceil(result["minimum"])] if "minimum" in result else []
    lows += [math.floor(result["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in result else []
    highs = [math.floor(result["maximum"])] if "maximum" in result else []
    highs += [math.ceil(result["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in result else []
    limits = _formats.INTEGERS.get(str(keywords.schema.get("format")))
    if limits and "multipleOf" not in keywords:  # which could not be enforced over so wide a range
        keywords.take("format")
        complexity.add(2 * _BOUND_COMPLEXITY, "numeric bounds")
        lows, highs = [*lows, limits[0]], [*highs, limits[1]]
    # xgrammar refuses a bound beyond 64 bits, such as that of an unsigned integer.
    lows, highs = [max(low, -(2**63)) for low in lows], [min(high, 2**63 - 1) for high in highs]
    result = ({"minimum": max(lows)} if lows else {}) | ({"maximum": min(highs)} if highs else {})
    if (step := keywords.take("multipleOf", float)) is None:
        return result
    if not step > 0:
        raise keywords.error("multipleOf", "must be greater than 0")
    if step > _MAX_MULTIPLE or step != int(step):
        keywords.report("multipleOf", f"it must be a whole number up to {_MAX_MULTIPLE}")
    elif result and not (lows and highs and min(highs) - max(lows) < _MAX_MULTIPLES_RANGE):
        keywords.report("multipleOf", f"it needs no bounds, or both with at most {_MAX_MULTIPLES_RANGE} values between")
    else:
        multiples = max(min(highs) - max(lows), 0) // int(step) if result else int(step) * RULE * RULE
        complexity.add(multiples, "multipleOf")
        result["multipleOf"] = int(step)
    return result


def number(keywords: Keywords, complexity: Complexity) -> dict[str, Any]:
    result = _bounds(keywords, complexity)
    for name, bound in result.items():
        if abs(bound) > (limit := _MAX_EXCLUSIVE_BOUND if name.startswith("exclusive") else _MAX_BOUND):
            keywords.report(name, f"a number's bound is not exact beyond {limit:.0e}")
    if not _has_room(result):
        raise keywords.error(" with ".join(result), "allows no number that has six decimals or fewer")
    keywords.report("multipleOf", "it is supported only for integers")
    if keywords.schema.get("format") in ("float", "double"):  # which say how to store it
        keywords.take("format")
    return result


def _has_room(bounds: dict[str, Any]) -> bool:
    """xgrammar writes six decimals at most. If no such number is within the bounds, it allows empty text."""
    nearby = (round(Fraction(str(bound)) * 10**6) + step for bound in bounds.values() for step in (-1, 0, 1))
    candidates = (Fraction(millionths, 10**6) for millionths in nearby)
    # A bound of 0.1 means one tenth, and not the double that is nearest to it.
    exact = {name: Fraction(str(bound)) for name, bound in bounds.items()}
    return not bounds or any(all(BOUNDS[name](each, exact[name]) for name in bounds) for each in candidates)


def _bounds(keywords: Keywords, complexity: Complexity) -> dict[str, Any]:
    bounds = {name: keywords.take(name, float) for name in BOUNDS if name in keywords}
    for name, bound in bounds.items():
        if not abs(bound) < math.inf:
            raise keywords.error(name, "must be finite")
    complexity.add(len(bounds) * _BOUND_COMPLEXITY, "numeric bounds")
    return bounds


class Strings:
    """Rewrites the string schemas of one document. A pattern that occurs many times is translated once."""

    def __init__(self, rules: StringRules, complexity: Complexity) -> None:
        self._rules, self._complexity = rules, complexity
        self._patterns: dict[tuple[str, str, int, int | None], tuple[Any, Pattern]] = {}

    def string(self, keywords: Keywords) -> dict[str, Any]:
        low, high = max(keywords.take("minLength", int, 0), 0), keywords.take("maxLength", int)
        if high is not None and low > high:
            raise keywords.error("maxLength", f"is {high}, but the string needs at least {low} characters")
        if low > MAX_SHORTEST:
            raise ValueError(
                f"json_schema has a part whose shortest match is above the limit of {MAX_SHORTEST} characters"
            )
        high = None if high is None or high > _MAX_LENGTH else high
        result, (shortest, longest) = self._shape(keywords, low, high)
        if not result:
            return self._rules.of_length(low, high) if low or high is not None else {}
        if shortest < low:
            keywords.report("minLength", "the pattern or format allows shorter strings")
        if high is not None and (longest is None or longest > high):
            keywords.report("maxLength", "the pattern or format allows longer strings")
        return result

    def key(self, keywords: Keywords, text: str) -> str:
        """Return the placeholder for a key of `patternProperties`. An unsupported one allows any key."""
        return self._pattern(keywords, "patternProperties", text)[0] or self._rules.key_matching(Pattern(r"[\s\S]*"))

    def _pattern(
        self, keywords: Keywords, keyword: str, text: str, low: int = 0, high: int | None = None
    ) -> tuple[Any, tuple[int, int | None]]:
        """Return the placeholder for a pattern, or None, and the shortest and the longest length that it allows."""
        if (key := (keyword, text, low, high)) not in self._patterns:
            self._complexity.add(len(text), "patterns")
            try:
                pattern = Pattern(text)
                pattern.limit_length(low, high)
                translate = self._rules.matching if keyword == "pattern" else self._rules.key_matching
                self._patterns[key] = translate(pattern), pattern
            except UnsupportedPatternError as error:
                keywords.report(keyword, str(error))
                return None, (0, None)
        placeholder, pattern = self._patterns[key]
        if not pattern.is_exact:
            keywords.report(keyword, "its lookarounds, word boundaries, inner anchors and flags are ignored")
        return placeholder, pattern.lengths

    def _shape(self, keywords: Keywords, low: int, high: int | None) -> tuple[dict[str, Any], tuple[int, int | None]]:
        """Enforce the format, or else the pattern. The schema is empty if there is neither."""
        name, text = keywords.take("format", str), keywords.take("pattern", str)
        if name in _formats.PATTERNS or name in _formats.BUILT_IN or name in _formats.APPROXIMATE:
            keywords.report("pattern", "it is ignored beside format")
            if name in _formats.APPROXIMATE:
                keywords.report("format", _formats.APPROXIMATE[name])
            if name not in _formats.PATTERNS:
                return {"format": name}, _formats.BUILT_IN.get(name, (0, None))
            text = _formats.PATTERNS[name]
        elif name not in _formats.ANY_STRING:
            keywords.report("format", f"{name!r} is not a known format")
        if text is None:
            return {}, (0, None)
        placeholder, lengths = self._pattern(keywords, "pattern", text, low, high)
        return placeholder or {}, lengths

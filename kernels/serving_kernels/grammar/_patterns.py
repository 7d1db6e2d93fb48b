"""Translate a schema's `pattern`, which describes a string's value, to EBNF for that string's JSON text.

xgrammar applies a pattern to the JSON text as it is, so some patterns allow a bare quote or backslash. It also drops
lookaheads and anchors without an error, and its automata allow too much for some nested repetitions: `(ba+)?`
allows "a".
"""

import functools
import importlib
import re
import sys
from collections.abc import Iterable
from typing import Any

import xgrammar

from . import _charsets
from ._charsets import Charset
from ._complexity import RULE, Complexity
from ._rules import Rules, macro

_PARSER: Any = importlib.import_module("re._parser")  # Python's own regex parser, which has no type stubs
_CHARACTERS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_MAX_UNROLLED = 128  # a character that repeats more often is counted instead
_COUNTED_COMPLEXITY = 32  # for each character that a counted class lists
_CATEGORY_COMPLEXITY = 300  # for working out the members of a class with \d, \s or \w
_MAX_SEQUENCE = 1000  # characters of EBNF
_ECMA_SYNTAX = re.compile(
    r"\\u\{(?P<code>[\da-fA-F]{1,6})\}|(?P<property>\\[pP]\{[\w=]+\})"
    r"|(?P<dash>\\[dDsSwW]-(?!.?-))|\\.|(?P<named>\(\?<(?![=!]))",
    re.DOTALL,
)
_ECMA_DOT = _charsets.complement(_charsets.of("\n\r\u2028\u2029"))
_ECMA_CATEGORIES = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": _charsets.union(
        [(0x2000, 0x200A), *_charsets.of(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
    ),
}


class UnsupportedPatternError(Exception):
    """No part of the pattern can be enforced. The message says why."""


class Pattern:
    """A parsed pattern. As in xgrammar, it has to match the whole string, which is stricter than JSON Schema."""

    def __init__(self, text: str) -> None:
        try:
            self._tree = _PARSER.parse(_ECMA_SYNTAX.sub(_python_syntax, text))
        except (re.error, OverflowError, RecursionError) as error:
            xgrammar.Grammar.from_regex(text)  # raises if the pattern is malformed, and not just of another dialect
            raise UnsupportedPatternError(f"its syntax is not supported: {error}") from None
        self._classes: set[tuple[Any, ...]] = set()
        self.is_exact = not self._tree.state.flags & ~re.UNICODE

    @property
    def lengths(self) -> tuple[int, int]:
        """The lengths of the shortest and the longest match."""
        return self._tree.getwidth()

    def limit_length(self, low: int, high: int | None) -> None:
        """Keep matches between these lengths, if the length depends on a single repetition, as in `id-[a-z]+`."""
        widths = [self._tree[i : i + 1].getwidth() for i in range(len(self._tree))]
        variable = [i for i, (shortest, longest) in enumerate(widths) if shortest != longest]
        if len(variable) != 1 or self._tree[variable[0]][0].name not in _REPEATS:
            return
        operator, (fewest, most, body) = self._tree[variable[0]]
        step, longest_step = body.getwidth()
        fixed = self.lengths[0] - fewest * step
        if step == longest_step:
            fewest = max(fewest, -((fixed - low) // step))
            most = most if high is None else min(most, (high - fixed) // step)
            if fewest <= most:
                self._tree[variable[0]] = operator, (fewest, most, body)
                self._tree.width = None  # the parser caches it

    def ebnf(self, rules: Rules, complexity: Complexity, tail: str) -> str:
        """Return EBNF for a match and then `tail`. If a part has to be left out, `is_exact` turns false.

        Each rule ends in the rule for all that follows it. The compiler can then decide nearly every token, where
        a rule that returned to its caller would leave them to each `fill`.
        """
        self._rules, self._complexity, self._tail = rules, complexity, tail
        return self._sequence(self._tree, tail, at_start=True, at_end=True)

    def _sequence(self, nodes: Any, tail: str, at_start: bool, at_end: bool) -> str:
        """`at_start` and `at_end` say that nothing can come before or after the nodes, so that an anchor holds."""
        consuming = [i for i, (operator, _) in enumerate(nodes) if operator.name != "AT"] or [len(nodes), -1]
        for i, (operator, value) in reversed(list(enumerate(nodes))):
            tail = self._node(operator.name, value, tail, at_start and i <= consuming[0], at_end and i >= consuming[-1])
            if len(tail) > _MAX_SEQUENCE:
                tail = self._choice([tail])
        return tail

    def _node(self, operator: str, value: Any, tail: str, at_start: bool, at_end: bool) -> str:
        self._complexity.add(1, "patterns")
        if operator in _CHARACTERS:
            return self._choice(self._character(operator, value, tail), may_inline=True)
        if operator == "SUBPATTERN":
            _, added_flags, removed_flags, body = value
            self.is_exact &= not (added_flags or removed_flags)
            return self._sequence(body, tail, at_start, at_end)
        if operator == "BRANCH":
            tail = self._named(tail)
            return self._choice([self._sequence(option, tail, at_start, at_end) for option in value[1]])
        if operator in _REPEATS:
            fewest, most, body = value
            return self._repeat(fewest, most, body, tail, at_start and most == 1, at_end and most == 1)
        if operator == "AT":
            self.is_exact &= (at_start and "BEGINNING" in value.name) or (at_end and "END" in value.name)
        elif operator in ("ASSERT", "ASSERT_NOT"):
            self.is_exact = False
        else:
            raise UnsupportedPatternError("it has a backreference, an atomic group or a part that matches nothing")
        return tail

    def _repeat(self, fewest: int, most: int, body: Any, tail: str, at_start: bool, at_end: bool) -> str:
        character = (body[0][0].name, body[0][1]) if len(body) == 1 and body[0][0].name in _CHARACTERS else None
        endless = most == _PARSER.MAXREPEAT
        if character and (fewest if endless else most) > _MAX_UNROLLED:
            self._character(*character, tail)
            return self._counted(_charset(*character), f"{{{fewest},{'' if endless else most}}}", tail)

        def once(then: str) -> list[str]:
            self._complexity.add(1, "patterns")
            return self._character(*character, then) if character else [self._sequence(body, then, at_start, at_end)]

        end = tail = self._named(tail)
        if endless:
            tail = self._rules.reserve()
            self._rules[tail] = " | ".join([*once(tail), end])
        else:
            for _ in range(most - fewest):
                tail = self._choice([*once(tail), end])
        for _ in range(fewest):
            tail = self._choice(once(tail))
        return tail

    def _counted(self, charset: Charset, count: str, tail: str) -> str:
        """An automaton that counts leaves every token to `fill`. A repeated class beside it settles most of them."""
        options = [f"{self._choice([macro(_charsets.regex(charset) + count)])} {tail}"]
        if tail == self._tail and (found := _charsets.single_class(charset)):
            spelling, listed = found
            self._complexity.add(listed * _COUNTED_COMPLEXITY, "patterns")
            options.append(f"{spelling}{count} {tail}")
        return self._choice(options, may_inline=True)

    def _character(self, operator: str, value: Any, tail: str) -> list[str]:
        if operator == "IN" and any(kind.name == "CATEGORY" for kind, _ in value) and tuple(value) not in self._classes:
            self._classes.add(tuple(value))
            self._complexity.add(_CATEGORY_COMPLEXITY, "patterns")
        spellings, weight = _spellings(_charset(operator, value))
        self._complexity.add(weight, "patterns")
        tail = self._named(tail) if len(spellings) > 1 else tail
        return [f"{spelling} {tail}" for spelling in spellings]

    def _named(self, sequence: str) -> str:
        return self._choice([sequence]) if " " in sequence else sequence

    def _choice(self, options: list[str], may_inline: bool = False) -> str:
        if may_inline and len(options) == 1:
            return options[0]
        self._complexity.add(RULE, "patterns")
        return self._rules.add(" | ".join(options))


def _python_syntax(token: re.Match[str]) -> str:
    if token["code"]:
        return rf"\U{int(token['code'], 16):08x}"
    if token["property"]:
        raise UnsupportedPatternError(f"it has a Unicode property, {token[0]}")
    if token["dash"]:  # in a class such as [\w-.], where Python would read a range
        return token[0][:-1] + r"\-"
    return "(?P<" if token["named"] else token[0]


def _charset(operator: str, value: Any) -> Charset:
    if operator == "ANY":
        return _ECMA_DOT
    if operator == "IN":
        return _class_members(tuple(value))
    return ((value, value),) if operator == "LITERAL" else _charsets.complement(((value, value),))


@functools.lru_cache(maxsize=256)
def _spellings(charset: Charset) -> tuple[list[str], int]:
    """The EBNF options for one character, and their complexity: about the number of ASCII characters allowed."""
    if not (spellings := _charsets.spellings(charset)):
        raise UnsupportedPatternError("it has a surrogate, or a character class that matches nothing")
    return spellings, max(sum(max(min(last, 127) - first + 1, 0) for first, last in charset), len(charset))


@functools.lru_cache(maxsize=256)
def _class_members(items: tuple[tuple[Any, Any], ...]) -> Charset:
    """JSON Schema's dialect is ECMA 262, but Python's validators read the categories as Unicode. Satisfy both."""
    return _charsets.intersection(_members(items, unicode=False), _members(items, unicode=True))


def _members(items: Iterable[tuple[Any, Any]], unicode: bool) -> Charset:
    ranges: list[tuple[int, int]] = []
    negated = False
    for operator, value in items:
        if operator.name == "NEGATE":
            negated = True
        elif operator.name == "CATEGORY":
            category = value.name.rpartition("_")[2]
            members = _unicode_category(category) if unicode else _ECMA_CATEGORIES[category]
            ranges += _charsets.complement(members) if "_NOT_" in value.name else members
        else:
            ranges.append(value if operator.name == "RANGE" else (value, value))
    return _charsets.complement(_charsets.union(ranges)) if negated else _charsets.union(ranges)


@functools.cache
def _unicode_category(category: str) -> Charset:
    every_character = "".join(map(chr, range(sys.maxunicode + 1)))
    return tuple((run.start(), run.end() - 1) for run in re.finditer(rf"\{category[0].lower()}+", every_character))

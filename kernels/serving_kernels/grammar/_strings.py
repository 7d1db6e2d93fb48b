"""Our own EBNF for the JSON strings that xgrammar gets wrong: those with a length limit or a pattern, and extra keys.

Each method returns a placeholder to put in the schema. xgrammar converts that schema to EBNF, and `substitute` then
replaces the placeholders with our rules.
"""

import json
import re
import uuid
from collections.abc import Iterable
from typing import Any

from . import _charsets
from ._complexity import CHARACTER_CLASS, RULE, Complexity
from ._patterns import Pattern
from ._rules import Rules, macro

EXACT_LENGTH = 1024  # with more characters left than this, positions are tracked in blocks
MAX_ESCAPED_LENGTH = 2**16 - 1  # from a block size of 256 on, xgrammar's masks take seconds

_QUOTE = r'"\""'
_PLAIN = r'[^\0-\x1f"\\\ud800-\udfff]'
_HEX = "[0-9a-fA-F]"
# An escape is one character of the value, so a surrogate comes only as half of a pair.
_CODE = rf'([0-9a-cA-CefEF] {_HEX} | [dD] [0-7] | [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F]) {_HEX} {_HEX}'
_ANY_REST = f'{_charsets.regex(_charsets.ANY)}*"'


# xgrammar would copy a plain character class into each rule that starts with it, and compute a mask for each copy.
_SHARED_RULES = {
    "string_plain": macro(_charsets.regex(_charsets.ANY, escapes=False)),
    "string_escape": r'"\\" (["\\/bfnrt] | "u" string_code)',
    "string_code": _CODE,
    "string_rest": f"{_QUOTE} | {_PLAIN} string_rest | string_escape string_rest",
}


class StringRules:
    """The rules that one schema needs."""

    def __init__(self, complexity: Complexity) -> None:
        self._complexity = complexity
        self._marker = uuid.uuid4().hex
        self._replacements: dict[str, int] = {}
        self._rules = Rules()
        self._other_keys: dict[frozenset[str], str] = {}

    def matching(self, pattern: Pattern) -> dict[str, Any]:
        """Return a schema for the strings that match."""
        return {"const": self._placeholder(f"{_QUOTE} {pattern.ebnf(self._rules, self._complexity, _QUOTE)}")}

    def key_matching(self, pattern: Pattern) -> str:
        """Return a key of `patternProperties`, to which xgrammar adds the quotes."""
        return self._placeholder(pattern.ebnf(self._rules, self._complexity, '""'))

    def of_length(self, low: int, high: int | None) -> dict[str, Any]:
        """Return a schema for strings of `low` to `high` characters, where an escape is one character."""
        if high is not None and high > MAX_ESCAPED_LENGTH >= low:
            start = f"({_PLAIN}{{{low},{high}}} {_QUOTE} | {self._remainder(low, MAX_ESCAPED_LENGTH)})"
        else:
            start = self._remainder(low, high)
        return {"const": self._placeholder(f"{_QUOTE} {start}")}

    def other_than(self, names: Iterable[str]) -> dict[str, Any]:
        """Return a schema for strings that differ from all `names`, however they are escaped."""
        root: dict[str, Any] = {}  # a trie, in which the key "" marks the end of a name
        for name in names:
            self._complexity.add(len(name) * RULE, "property names")
            node = root
            for character in (*name, ""):
                node = node.setdefault(character, {})
        start = self._rules.reserve()
        pending = [(start, root)]
        while pending:
            rule, node = pending.pop()
            options = [self._key_without(frozenset(node) - {""})] + ([] if "" in node else [_QUOTE])
            for character in filter(None, node):
                pending.append((self._rules.reserve(), node[character]))
                spelling = json.dumps(character, ensure_ascii=False)[1:-1]
                options.append(f"{json.dumps(spelling, ensure_ascii=False)} {pending[-1][0]}")
            self._rules[rule] = " | ".join(options)
        return {"const": self._placeholder(f"{_QUOTE} {start}")}

    def substitute(self, ebnf: str) -> str:
        """Complete the EBNF that xgrammar printed for the schema."""
        # xgrammar prints "éa" as "\xe9a", which it would read back as the single character U+0E9A.
        ebnf = re.sub(r"\\x|\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], ebnf)
        # Its class for a string's characters includes the surrogates, whose bytes are not UTF-8.
        ebnf = re.sub(r"(?m)^(basic_string_sub ::= .*?\[\^)", r"\1\\ud800-\\udfff", ebnf)
        replacements, marked = list(self._replacements), rf"{self._marker}(\d+)"
        placeholder = rf'"\\"{marked}\\""|Regex\("{marked}", json_string=true\)'
        ebnf = re.sub(placeholder, lambda found: replacements[int(found[1] or found[2])], ebnf)
        if self._marker in ebnf:
            raise RuntimeError("this version of xgrammar prints grammars in a form that is not supported")
        return "\n".join([ebnf, *(f"{name} ::= {body}" for name, body in (_SHARED_RULES | self._rules).items())])

    def _placeholder(self, replacement: str) -> str:
        return f"{self._marker}{self._replacements.setdefault(replacement, len(self._replacements))}"

    def _key_without(self, first: frozenset[str]) -> str:
        """The rule for the rest of a string whose next character is not among `first`."""
        if first not in self._other_keys:
            self._complexity.add(2 * CHARACTER_CLASS, "property names")
            rule = self._other_keys[first] = self._rules.reserve()
            self._rules[rule] = macro(_charsets.regex(_charsets.complement(_charsets.of(first))) + _ANY_REST)
        return self._other_keys[first]

    def _remainder(self, low: int, high: int | None) -> str:
        """The rule for `low` to `high` more characters and the closing quote.

        The obvious `(plain | escape){low,high}` takes tens of milliseconds for each mask. xgrammar is quick only for
        a repeated class that ends at the quote. So each position has one such option, for a string with no further
        escape, which settles nearly every token. Beside it, a chain of rules counts the characters up to an escape.
        """
        start = _name("string_left", low, high)
        while (rule := _name("string_left", low, high)) not in self._rules:
            self._complexity.add(RULE, "string lengths")
            counting = _name("string_count", low, high)
            if low == 0 and not high:
                self._rules[rule] = self._rules[counting] = _QUOTE if high == 0 else "string_rest"
                break
            self._rules[rule] = f"{_PLAIN}{{{low},{'' if high is None else high}}} {_QUOTE} | {counting}"
            step = _step(low, high)
            low, high = max(low - 1, 0), None if high is None else high - step
            before_escape = f"string_plain{{0,{step - 1}}} " if step > 1 else ""
            self._rules[counting] = f"{before_escape}string_escape {_name('string_left', low, high)}"
            if high != 0:
                self._rules[counting] += f" | {'string_plain ' * step}{_name('string_count', low, high)}"
        return start


def _name(prefix: str, low: int, high: int | None) -> str:
    return f"{prefix}_{low}_{high}"


def _step(low: int, high: int | None) -> int:
    """How many characters one link of the chain covers. An escape uses up the rest of its link."""
    if low or high is None or high <= EXACT_LENGTH:
        return 1
    block = 1 << (high.bit_length() - 9)
    return high % block or min(block, high - EXACT_LENGTH)

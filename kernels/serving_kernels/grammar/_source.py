"""A grammar's source text and compile options, which together are the cache's key, and their way to xgrammar."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xgrammar

from ..runtime import arguments as check
from . import _endings, _limits, _named_tokens, _schema
from ._complexity import Complexity
from ._strings import StringRules
from ._unenforced import Unenforced

_DEFAULTS: dict[str, dict[str, Any]] = {
    "json_schema": {
        "any_whitespace": True,
        "indent": None,
        "separators": None,
        "strict_mode": True,
        "max_whitespace_cnt": None,
        "any_order": False,
    },
    "regex": {},
    "ebnf": {"root_rule_name": "root"},
}
_COMPILERS = {"json_schema": "compile_json_schema", "regex": "compile_regex", "ebnf": "compile_grammar"}
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (?:Check failed: .*? is false: )?")
_MAX_REASON_LENGTH = 400


class Source(NamedTuple):
    kind: str
    text: str
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def from_arguments(cls, grammars: dict[str, Any], options: dict[str, Any], max_bytes: int) -> "Source":
        given = [kind for kind, grammar in grammars.items() if grammar is not None]
        if len(given) != 1:
            raise TypeError(f"give exactly one of json_schema, regex and ebnf, not {' and '.join(given) or 'none'}")
        kind, text = given[0], grammars[given[0]]
        if kind == "json_schema" and isinstance(text, dict):
            text = _limits.schema_text(text, max_bytes)
        if not isinstance(text, str):
            needed = "a string or a dict" if kind == "json_schema" else "a string"
            raise TypeError(f"{kind} is {type(text).__name__} but must be {needed}")
        _limits.check_size(kind, len(text), max_bytes)
        chosen = dict(_DEFAULTS[kind])
        for name, value in options.items():
            if name not in chosen:
                raise TypeError(f"{name} is not an option of {kind}, which takes {', '.join(chosen) or 'none'}")
            chosen[name] = None if value is None and chosen[name] is None else _option(name, value)
        return cls(kind, text, tuple(chosen.items()))

    def prepare(self, max_bytes: int, max_complexity: int) -> "Prepared":
        """Check the limits, and rewrite a schema. This is quick, even for a grammar that is slow to compile."""
        _limits.check_text(self.kind, self.text, max_bytes)
        complexity, options = Complexity(self.kind, max_complexity), dict(self.options)
        if self.kind != "json_schema":
            complexity.add_text(self.text)
            return Prepared(self, *_named_tokens.literals_and_ids(self.kind, self.text))
        with _explained(self.kind):
            schema = _schema.rewrite(
                self.text, complexity, strict_mode=options["strict_mode"], any_order=options["any_order"]
            )
        return Prepared(self._replace(text=schema.text), schema.literals, [], schema.strings, schema.unenforced)


class Prepared(NamedTuple):
    source: Source
    literals: list[str]
    token_ids: list[str]
    strings: StringRules | None = None
    unenforced: tuple[Unenforced, ...] = ()

    def compile(self, compiler: xgrammar.GrammarCompiler) -> xgrammar.CompiledGrammar:
        kind, text, options = self.source
        with _explained(kind):
            if self.strings:
                ebnf = str(xgrammar.Grammar.from_json_schema(text, **dict(options)))
                compiled = compiler.compile_grammar(self.strings.substitute(ebnf))
            else:
                compiled = getattr(compiler, _COMPILERS[kind])(text, **dict(options))
        _endings.check(kind, compiled.grammar)
        return compiled


@contextmanager
def _explained(kind: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, UnicodeError) as error:
        raise ValueError(f"{kind} does not compile: {_reason(error)}") from None


def _option(name: str, value: Any) -> Any:
    if name == "indent":
        return check.integer(name, value, 0, 64)
    if name == "max_whitespace_cnt":
        return check.integer(name, value, 1, _limits.MAX_COUNT)
    if name == "separators":
        if not (isinstance(value, (tuple, list)) and len(value) == 2 and all(isinstance(s, str) for s in value)):
            raise TypeError(f"separators is {value!r} but must be two strings")
        if [s.strip(" ") for s in value] != [",", ":"] or max(map(len, value)) > 64:
            raise ValueError(f"separators is {value!r} but must be a comma and a colon, with a few spaces at most")
        return tuple(value)
    needed = str if name == "root_rule_name" else bool
    if not isinstance(value, needed):
        raise TypeError(f"{name} is {type(value).__name__} but must be a {needed.__name__}")
    return value


def _reason(error: Exception) -> str:
    """xgrammar's message, without its leading timestamp and C++ location, and cut short: it may quote a schema."""
    reason = _LOG_PREFIX.sub("", str(error)).strip() or "xgrammar gives no reason"
    return reason if len(reason) <= _MAX_REASON_LENGTH else reason[:_MAX_REASON_LENGTH] + "..."

"""A grammar's source text and compile options, which together are the cache's key."""

import re
from typing import Any, NamedTuple

import xgrammar

from ..runtime import arguments as check
from . import _endings, _limits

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
    def from_arguments(cls, grammars: dict[str, Any], options: dict[str, Any]) -> "Source":
        given = [kind for kind, grammar in grammars.items() if grammar is not None]
        if len(given) != 1:
            raise TypeError(f"give exactly one of json_schema, regex and ebnf, not {' and '.join(given) or 'none'}")
        kind, text = given[0], grammars[given[0]]
        if kind == "json_schema" and isinstance(text, dict):
            text = _limits.schema_text(text)
        if not isinstance(text, str):
            needed = "a string or a dict" if kind == "json_schema" else "a string"
            raise TypeError(f"{kind} is {type(text).__name__} but must be {needed}")
        _limits.check_size(kind, len(text))
        chosen = dict(_DEFAULTS[kind])
        for name, value in options.items():
            if name not in chosen:
                raise TypeError(f"{name} is not an option of {kind}, which takes {', '.join(chosen) or 'none'}")
            chosen[name] = None if value is None and chosen[name] is None else _option(name, value)
        return cls(kind, text, tuple(chosen.items()))

    def compile(self, compiler: xgrammar.GrammarCompiler) -> xgrammar.CompiledGrammar:
        try:
            compiled = getattr(compiler, _COMPILERS[self.kind])(self.text, **dict(self.options))
        except (RuntimeError, UnicodeError) as error:
            raise ValueError(f"{self.kind} does not compile: {_reason(error)}") from None
        _endings.check(self.kind, compiled.grammar)
        return compiled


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

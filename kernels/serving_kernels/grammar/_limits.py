"""Reject grammars that would crash xgrammar's compiler, or that it would misread, before it sees them."""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 128
MAX_REF_DEPTH = 4096
MAX_COUNT = 100_000
MAX_PROPERTIES = 2**31 - 1
MAX_STACKED = 3

# The closing quote is optional so that a scan stays linear on text that lacks it.
STRING = r'"(?:[^"\\]|\\.)*+"?'
CLASS = r"\[(?:[^\]\\]|\\.)*+\]?"
_GROUPS = r"(?P<open>\()|(?P<close>\))|\{(?P<counts>[\d\s,]++)\}"
_JSON = re.compile(rf"{STRING}|(?P<open>[\[{{])|(?P<close>[\]}}])", re.DOTALL)
_STACKED = rf"(?P<stacked>(?:[*+?]|\{{[\d\s,]++\}}){{{MAX_STACKED + 1}}})"
_REGEX = re.compile(rf"\\u\{{\w*+\}}|\\.|{CLASS}|{_STACKED}|{_GROUPS}", re.DOTALL)
_EBNF = re.compile(rf"\#[^\r\n]*|{STRING}|{CLASS}|{_GROUPS}|(?P<macro>\bRegex(?=\s*+[(\#]))", re.DOTALL)


def schema_text(schema: dict[str, Any], max_bytes: int) -> str:
    """Serialise a schema in the dict's own order, since the order of properties changes what the grammar accepts."""
    # Check the size first: a small dict with shared parts can expand to more text than fits in memory.
    size = 0
    for value, _ in walk(schema):
        size += len(value) + 1 if isinstance(value, (str, dict, list, tuple)) else 1
        check_size("json_schema", size // 2, max_bytes)
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"json_schema is not JSON: {error}") from None


def check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(f"{name} is longer than the limit of {max_bytes} bytes, which max_text_bytes sets")


def check_text(kind: str, text: str, max_bytes: int) -> None:
    try:
        check_size(kind, len(text.encode()), max_bytes)
    except UnicodeEncodeError as error:
        raise ValueError(f"{kind} has a lone surrogate at position {error.start}, which UTF-8 cannot encode") from None
    if "\0" in text:  # xgrammar would treat it as the end of the text
        raise ValueError(f"{kind} has a NUL character at position {text.index(chr(0))}; write it as an escape")
    if kind == "json_schema":
        _check_schema(text)
    else:
        _scan(kind, text, _REGEX if kind == "regex" else _EBNF)


def _check_schema(text: str) -> None:
    _scan("json_schema", text, _JSON)
    try:
        schema = json.loads(text)
    except ValueError as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    refs: dict[str, int] = {}
    for value, depth in walk(schema):
        if not isinstance(value, dict):
            continue
        if isinstance(ref := value.get("$ref"), str):
            refs[ref] = max(depth, refs.get(ref, 0))
        for keyword in ("minProperties", "maxProperties"):  # xgrammar keeps only their low 32 bits
            if isinstance(count := value.get(keyword), int) and count > MAX_PROPERTIES:
                raise ValueError(f"json_schema has a {keyword} above the limit of {MAX_PROPERTIES}")
        by_pattern = value.get("patternProperties")
        for pattern in (value.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())):
            if isinstance(pattern, str):
                _scan("a pattern in json_schema", pattern, _REGEX)
    # xgrammar recurses into each reference at most once on a path, so this sum bounds the depth of its stack.
    if sum(refs.values()) > MAX_REF_DEPTH:
        raise ValueError(
            f"json_schema has {len(refs)} different $refs, whose depths add up to over the limit of {MAX_REF_DEPTH}"
        )


def walk(schema: Any, depth: int = 1) -> Iterator[tuple[Any, int]]:
    """Every key and value, with its depth."""
    stack = [(schema, depth)]
    while stack:
        value, depth = stack.pop()
        yield value, depth
        if isinstance(value, (dict, list, tuple)):
            if depth > MAX_DEPTH:
                raise ValueError(f"json_schema contains itself or nests deeper than the limit of {MAX_DEPTH} levels")
            children = (*value, *value.values()) if isinstance(value, dict) else value
            stack += [(child, depth + 1) for child in children]


def _scan(name: str, text: str, syntax: re.Pattern[str]) -> None:
    depth, in_macro = 0, False
    for token in syntax.finditer(text):
        if token.lastgroup == "open":
            depth += 1
            if depth > MAX_DEPTH:
                raise ValueError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels")
        elif token.lastgroup == "close":
            depth = max(depth - 1, 0)
        elif token.lastgroup == "counts":
            # xgrammar keeps only the low 32 bits of a count. float() takes any number of digits.
            if any(float(count) > MAX_COUNT for count in re.findall(r"\d+", token["counts"])):
                raise ValueError(f"{name} has a repetition count above the limit of {MAX_COUNT}")
        elif token.lastgroup == "stacked":  # each quantifier adds a level of nesting, without any bracket
            raise ValueError(f"{name} has more quantifiers in a row than the limit of {MAX_STACKED}")
        elif token.lastgroup == "macro":
            in_macro = True
        elif in_macro and token[0].startswith('"'):
            _scan(f"a Regex in {name}", unquote(token[0]), _REGEX)
            in_macro = False


def unquote(literal: str) -> str:
    """The text of an EBNF string, resolving those escapes that could encode a regex's punctuation."""

    def resolve(escape: re.Match[str]) -> str:
        if digits := escape[1] or escape[2] or escape[3]:
            return chr(min(int(digits, 16), 0xD7FF))
        return escape[4] if escape[4] in '\\"?' else " "

    return re.sub(r"(?s)\\(?:x([\da-fA-F]+)|u([\da-fA-F]{4})|U([\da-fA-F]{8})|(.))", resolve, literal[1:-1])

"""Find the special tokens that a grammar names, by their whole text in a literal or by id in EBNF's `Token(...)`."""

import re

from ._limits import CLASS, STRING, unquote

_REGEX_SYNTAX = re.compile(rf"\\(?P<escaped>\W)|\\.|{CLASS}|[.^$|?*+(){{}}]", re.DOTALL)
_EBNF = re.compile(
    rf"\#[^\r\n]*|{CLASS}|\bRegex\s*+\(\s*+(?P<regex>{STRING})|(?P<string>{STRING})|\bToken\s*+\((?P<ids>[\d\s,]*+)\)",
    re.DOTALL,
)


def literals_and_ids(kind: str, text: str) -> tuple[list[str], list[str]]:
    """Return the literal texts and the token ids of a regex or of EBNF."""
    if kind == "regex":
        return [_REGEX_SYNTAX.sub(lambda token: token["escaped"] or "\0", text)], []
    literals, ids = [], []
    for token in _EBNF.finditer(text):
        if token["regex"]:
            literals += literals_and_ids("regex", unquote(token["regex"]))[0]
        elif token["string"]:
            literals.append(unquote(token["string"]))
        elif token["ids"]:
            ids += re.findall(r"\d+", token["ids"])
    return literals, ids


def named(special: dict[int, str], literals: list[str], ids: list[str]) -> tuple[frozenset[int], frozenset[int]]:
    """Return the special tokens that are named by their text, and those that are named by their id."""
    joined, numbers = "\0".join(literals), set(ids)
    by_text = frozenset(token for token, text in special.items() if text and text in joined)
    return by_text, frozenset(token for token in special if str(token) in numbers)

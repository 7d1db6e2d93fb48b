"""Sets of characters, and how a JSON string spells them."""

from collections.abc import Iterable

Charset = tuple[tuple[int, int], ...]  # ascending, disjoint and inclusive ranges of code points

_LAST = 0x10FFFF
ANY: Charset = ((0, 0xD7FF), (0xE000, _LAST))  # UTF-8 cannot encode the surrogates between these
# In three classes, because xgrammar allows overlong UTF-8 for a range that crosses U+0800 or U+10000.
_UNESCAPED: tuple[Charset, ...] = (
    ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x7FF)),
    ((0x800, 0xD7FF), (0xE000, 0xFFFF)),
    ((0x10000, _LAST),),
)
_MAX_LEFT_OUT = 32  # ranges in a negated class
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def of(characters: Iterable[str]) -> Charset:
    return union((ord(character), ord(character)) for character in characters)


def union(ranges: Iterable[tuple[int, int]]) -> Charset:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], last))
        else:
            merged.append((first, last))
    return tuple(merged)


def complement(charset: Charset) -> Charset:
    firsts, lasts = [0, *(last + 1 for _, last in charset)], [*(first - 1 for first, _ in charset), _LAST]
    return tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def intersection(left: Charset, right: Charset) -> Charset:
    return complement(union(complement(left) + complement(right)))


def spellings(charset: Charset) -> list[str]:
    """The ways to write one member in a JSON string, as EBNF. A member is escaped only if JSON demands that."""
    return [" ".join(_class(part, "U{:08x}") for part in parts) for parts in _spellings(charset)]


def regex(charset: Charset, escapes: bool = True) -> str:
    """The same as a regex, in one group."""
    options = [parts for parts in _spellings(charset) if escapes or len(parts) == 1]
    return f"({'|'.join(''.join(_class(part, 'u{{{:x}}}') for part in parts) for parts in options)})"


def single_class(charset: Charset) -> tuple[str, int] | None:
    """One EBNF class for the common members that need no escape, and how many ASCII characters it has to list."""
    plain = intersection(charset, union(part for parts in _UNESCAPED for part in parts))
    if len(left_out := complement(plain)) <= _MAX_LEFT_OUT and plain and plain[-1][1] == _LAST:
        return "[^" + _class(left_out, "U{:08x}")[1:], 0
    members = intersection(plain, ((0, 127),))
    return (_class(members, ""), sum(last - first + 1 for first, last in members)) if members else None


def _spellings(charset: Charset) -> list[list[Charset]]:
    members = [chr(code) for first, last in charset for code in range(first, min(last, ord("\\")) + 1)]
    options = [[intersection(charset, part)] for part in _UNESCAPED]
    options.append([of("\\"), of(_SHORT_ESCAPES[member] for member in members if member in _SHORT_ESCAPES)])
    codes = [f"{ord(member):02x}" for member in members if member not in _SHORT_ESCAPES]
    for digit in "01":
        endings = "".join(code[1] + code[1].upper() for code in codes if code[0] == digit)
        options.append([*map(of, f"\\u00{digit}"), of(endings)])
    return [parts for parts in options if all(parts)]


def _class(charset: Charset, long_escape: str) -> str:
    def character(code: int) -> str:
        if code < 128 and chr(code).isalnum():
            return chr(code)
        return "\\" + ("u{:04x}" if code <= 0xFFFF else long_escape).format(code)

    ranges = (character(first) + (f"-{character(last)}" if last > first else "") for first, last in charset)
    return f"[{''.join(ranges)}]"

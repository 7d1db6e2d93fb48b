"""The values of `format` that are known. A grammar may leave out rare forms of a format, such as leap seconds."""

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = rf"(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_OCTET = r"([1-9]?\d|1\d\d|2[0-4]\d|25[0-5])"
_POINTER = "(/([^~]|~[01])*)?"
_HEX = "[0-9a-fA-F]"


def _groups(fewest: int, most: int) -> str:
    """That many colon-separated groups of an IPv6 address."""
    if most == 0:
        return ""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}"


_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = [_groups(8, 8), f"::(ffff:)?{_IPV4}", *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]

# xgrammar's own versions of these allow values such as February 31 and 010.0.0.1.
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "ipv4": _IPV4,
    "ipv6": "|".join(_IPV6),
    # pydantic's names for a UUID of one version
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}

# The formats that xgrammar enforces, with the shortest and the longest length that it allows (None if unlimited).
BUILT_IN: dict[str, tuple[int, int | None]] = {
    "duration": (3, None),
    "email": (3, None),
    "uri": (2, None),
    "uri-reference": (0, None),
    "uuid": (36, 36),
}

# pydantic and OpenAPI write these to say what a string is for, and every string satisfies them.
ANY_STRING = {"binary", "password", "path"}

# OpenAPI's and Rust's integer types, with their least and greatest values.
INTEGERS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}

# The formats that xgrammar only approximates, with what it misses.
APPROXIMATE = {
    "hostname": "the lengths of the name and its labels are not limited",
    "uri-template": "reserved operators are allowed",
}

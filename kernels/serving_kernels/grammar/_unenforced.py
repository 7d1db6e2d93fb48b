"""Tell the caller which keywords of a schema the grammar does not enforce."""

import warnings
from types import FrameType
from typing import NamedTuple

_MAX_LINES = 100


class Unenforced(NamedTuple):
    keyword: str
    place: str
    reason: str


class UnenforcedKeywordWarning(UserWarning):
    """A finished output may violate its JSON schema, because the grammar does not enforce some of its keywords.

    `keywords` has an entry for each, with the fields `keyword`, `place` (a JSON pointer such as
    `#/properties/tags`) and `reason`.
    """

    def __init__(self, message: str, keywords: tuple[Unenforced, ...] = ()) -> None:
        super().__init__(message)
        self.keywords = keywords


def report(keywords: tuple[Unenforced, ...], action: str, caller: FrameType) -> None:
    if not keywords or action == "ignore":
        return
    lines = [f"  {keyword} at {place}: {reason}" for keyword, place, reason in keywords[:_MAX_LINES]]
    if len(keywords) > _MAX_LINES:
        lines.append(f"  and {len(keywords) - _MAX_LINES} more")
    message = "\n".join(["json_schema has keywords that are not enforced, so an output may violate them:", *lines])
    if action == "error":
        raise ValueError(message)
    # `warnings.warn` shows a message once for each calling line, which would hide the next schema's warning.
    warnings.warn_explicit(
        UnenforcedKeywordWarning(message, keywords),
        UnenforcedKeywordWarning,
        caller.f_code.co_filename,
        caller.f_lineno,
        caller.f_globals.get("__name__", "<unknown>"),
    )

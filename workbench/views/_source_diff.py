"""The difference between two versions of some source code."""

import difflib
from html import escape

_SHADES = {"+": "#1a54", "-": "#d434"}


def source_diff(old: str, new: str) -> str:
    """The changed lines with a little context, as HTML. It is empty if the texts are the same."""
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2))[2:]
    drawn = "".join(
        f'<div style="background:{_SHADES.get(line[0], "none")}">{"⋯" if line[0] == "@" else escape(line)}</div>'
        for line in lines
    )
    return drawn and f'<div class="wb-diff" style="font-family:monospace;white-space:pre-wrap">{drawn}</div>'

"""Rows of coloured cells and small print, in HTML that JupyterLab does not sanitise away in a saved notebook."""

import itertools
from collections.abc import Iterable

from ._page import Page, Small

MUTED = 'style="color:#888"'


def small_print(text: str) -> str:
    """For a page that ends with HTML of its own."""
    return Page("", [Small(text)]).html()


def strip(colours: Iterable[str], pixels: int) -> str:
    """Adjacent cells of the same colour become one HTML element, which keeps a notebook small."""
    runs = [(colour, len(list(run))) for colour, run in itertools.groupby(colours)]
    cells = "".join(f'<div style="width:{n * pixels}px;background:{colour}"></div>' for colour, n in runs)
    gaps = f";mask:repeating-linear-gradient(90deg,red 0 {pixels - 1}px,#0000 0 {pixels}px)"
    return f'<div style="display:flex;height:12px;margin:1px 0{gaps}">{cells}</div>'

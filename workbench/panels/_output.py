"""Show a widget in a notebook so that the notebook also keeps its last state.

A widget dies with its kernel. So each is followed by a second output, a still of it in plain HTML, which is kept up to
date. A style sheet shows the widget while it is live, and the still otherwise.
"""

import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython.display import display, update_display

from ..common import live_view
from ..views import Page, Small

_LIVE = ".wb-live:not(.jupyter-widgets-disconnected)"
_STYLE = (
    f"<style>.jp-OutputArea-child:has({_LIVE})+:has(.wb-still),"
    f".jp-OutputArea-child:has(>.lm-Panel):has(+* .wb-still):not(:has({_LIVE}))"
    "{display:none!important}</style>"
)
_NOTE = Page("", [Small("This is a still of the last state. Run the cell to get the controls.")])


class _Link(anywidget.AnyWidget):
    """Runs `link.js` in the page. It is never drawn, because anywidget gives up on a view that takes 2 s to start."""

    _esm = Path(__file__).with_name("link.js").read_text(encoding="utf-8")
    name = traitlets.Unicode().tag(sync=True)
    still = traitlets.Dict().tag(sync=True)


class LiveOutput:
    """`on_message` gets what `link.js` sends: clicks on the widget's HTML, and the news that its output is gone."""

    def __init__(self, root: widgets.DOMWidget, on_message: Callable[[dict[str, Any]], None] = lambda _: None) -> None:
        self._root, self._on_message, self._name = root, on_message, f"wb-{uuid.uuid4().hex[:12]}"
        self._link, self._is_displayed = _Link(name=self._name), False
        self._link.on_msg(self._receive)
        root.add_class("wb-live").add_class(self._name)

    def display(self) -> None:
        self._is_displayed = True
        display(live_view(self._root), raw=True)
        display(self._link.still, raw=True, display_id=self._name)

    def set_still(self, text: str, html: str) -> None:
        still = {
            "text/plain": text,
            "text/html": f'{_STYLE}<div class="wb-still {self._name}">{html}{_NOTE.html()}</div>',
        }
        if still != self._link.still:
            self._link.still = still
            self.send_still()

    def send_still(self) -> None:
        if self._is_displayed:
            update_display(self._link.still, raw=True, display_id=self._name)

    def close(self) -> None:
        """Remove the widget from every page, which leaves the still."""
        self._link.close()
        close_all(self._root)

    def _receive(self, _: Any, message: dict[str, Any], __: Any) -> None:
        if message["action"] == "connected":  # a page misses the updates that are sent while it loads
            for widget in [self._link, *_tree(self._root)]:
                widget.send_state()
        else:
            self._on_message(message)


def close_all(root: widgets.Widget) -> None:
    for widget in list(_tree(root)):
        widget.close()


def _tree(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    yield widget
    for child in getattr(widget, "children", ()):
        yield from _tree(child)

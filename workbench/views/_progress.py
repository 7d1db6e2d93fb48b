"""A progress bar, in a terminal or a notebook."""

import contextlib
import sys
from collections.abc import Iterator
from html import escape
from typing import Any

from ..common import Progress
from ._jupyter import running_kernel


class _Bar(Progress):
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def expect(self, steps: int) -> None:
        self._bar.total = (self._bar.total or 0) + steps

    def advance(self) -> None:
        self._bar.update()


class _NotebookLine:
    """A file that shows the last line written to it as one output of the cell. A blank line empties that output.

    JupyterLab paints stderr red, even after the bar is erased, and a widget would be saved as an error message.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        bundle = {"text/html": f"<pre>{escape(text.strip())}</pre>"} if text.strip() else {}
        if self._output is not None:
            self._output.update(bundle, raw=True)
        elif bundle:
            self._output = display(bundle, raw=True, display_id=True)

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    from tqdm import tqdm

    file = _NotebookLine() if running_kernel() else None
    interval = 0.2 if file or sys.stderr.isatty() else 15
    with tqdm(desc=title, file=file, leave=False, delay=1, mininterval=interval, unit="") as bar:
        yield _Bar(bar)

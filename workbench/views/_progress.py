"""A progress bar, in a terminal or a notebook."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ..common import Progress


class _Bar(Progress):
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def expect(self, steps: int) -> None:
        self._bar.total = (self._bar.total or 0) + steps

    def advance(self) -> None:
        self._bar.update()


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    # Use tqdm's text bar, because a widget would be saved in the notebook as an output that cannot be shown again.
    from tqdm import tqdm

    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(desc=title, leave=False, delay=1, mininterval=0.2 if is_watched else 15, unit="") as bar:
        yield _Bar(bar)

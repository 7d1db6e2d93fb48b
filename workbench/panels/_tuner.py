"""`wb.tuner`: the choices, what the chosen config does, and a sweep."""

import threading
from typing import Any

import ipywidgets as widgets

from ..common import live_view
from ..declaring import Impl
from ..isolation import gpu_turn
from ..tuning import CustomTimer, Store, Sweep, Trial, refuse_if_huge
from ..views import Page
from ._choices import Choices, Selection
from ._job_queue import JobQueue
from ._reading import Reading, readings
from ._reading_pages import pages
from ._sweeping import Sweeping

_STYLE = """<style>
.wb-tuner .widget-html-content { line-height: 1.5; overflow-x: auto }
.wb-tuner .widget-dropdown { margin-right: 12px }
.wb-tuner th { border-bottom: 1px solid var(--jp-border-color1) }
.wb-verdict, .wb-sweep { border-top: 1px solid var(--jp-border-color2); margin: 8px 0; padding-top: 8px }
.wb-tuner .xtick text, .wb-tuner .ytick text { fill: var(--jp-content-font-color1) !important }
</style>"""


class Tuner:
    """Shows itself in a notebook. A program drives it as a hand does: through `controls` and `buttons`."""

    def __init__(
        self,
        impls: list[Impl],
        narrow: dict[str, Any],
        *,
        peers: bool,
        timeout: float,
        store: Store,
        timer: CustomTimer | None,
    ) -> None:
        for impl in impls:
            refuse_if_huge(impl)
        self._op, self._peers, self._timeout = impls[0].op, peers, timeout
        self._lane, self._showing = JobQueue(), threading.Lock()
        self._choices = Choices(impls, narrow, self._refresh)
        self._sweeping = Sweeping(store, self._pick, timer=timer, timeout=timeout)
        self._verdict, self._assembly = widgets.HTML(), widgets.HTML()
        self._drawer = widgets.Accordion([self._assembly], titles=["Assembly of the chosen config"])
        title = widgets.HTML(_STYLE + self._title().html())
        self._box = widgets.VBox([title, self._choices, self._verdict, self._sweeping, self._drawer])
        for widget, name in (
            (self._box, "tuner"),
            (self._verdict, "verdict"),
            (self._sweeping, "sweep"),
            (self._assembly, "assembly"),
        ):
            widget.add_class(f"wb-{name}")
        self._refresh()

    @property
    def controls(self) -> dict[str, widgets.Dropdown]:
        """By name: "impl", "model", "case", "dtype", the batch size and each config parameter, where they apply."""
        return self._choices.controls

    @property
    def buttons(self) -> dict[str, widgets.Button]:
        """By name: "start", which also resumes, "stop" and "export"."""
        return {name: getattr(self._sweeping, name) for name in ("start", "stop", "export")}

    @property
    def reading(self) -> Reading:
        """The chosen config's `assembly`, `report` or `error`, and `bench`, as far as they are known."""
        return self._reading

    @property
    def sweep(self) -> Sweep | None:
        """The sweep of the chosen settings, once it has ended."""
        return self._sweeping.result

    def widget(self) -> widgets.Widget:
        return self._box

    def wait(self, timeout: float | None = None) -> "Tuner":
        """Until the check, the timing and any sweep are done."""
        if not all(lane.wait(timeout) for lane in (self._sweeping.lane, self._lane)):
            raise TimeoutError(f"the tuner is still working after {timeout:g} s")
        return self

    def _refresh(self) -> None:
        selection = self._choices.selection()
        self._sweeping.show(selection)
        with self._showing:
            self._selection = selection
            self._show(Reading(selection.case, selection.config))
        self._lane.submit(lambda: self._read(selection))

    def _read(self, selection: Selection) -> None:
        with gpu_turn():
            for reading in readings(selection, self._peers, self._timeout):
                with self._showing:
                    if selection is not self._selection:
                        return
                    self._show(reading)

    def _show(self, reading: Reading) -> None:
        self._reading = reading
        self._verdict.value = "".join(page.html() for page in self._verdict_pages())
        waiting = Page("", [reading.no_assembly or "Compiling…"])
        self._assembly.value = waiting.html() if reading.assembly is None else reading.assembly._repr_html_()

    def _pick(self, trial: Trial) -> None:
        size = self._selection.size
        self._choices.choose(({size: trial.case[size]} if size else {}) | trial.config)
        self._drawer.selected_index = 0

    def _title(self) -> Page:
        return Page(f"Tuner of {self._op.name}")

    def _verdict_pages(self) -> list[Page]:
        return pages(self._selection.impl.name, self._reading, self._sweeping.recorded)

    def _pages(self) -> list[Page]:
        return [self._title(), *self._verdict_pages(), self._sweeping.page()]

    def __repr__(self) -> str:
        return "\n".join(page.text() for page in self._pages())

    def _repr_html_(self) -> str:
        still = Page("", ["This is a still of the panel. Run the cell for its controls."])
        return "".join(page.html() for page in [*self._pages(), still])

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return live_view(self._box)

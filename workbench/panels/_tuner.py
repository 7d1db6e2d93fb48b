"""The panel that `wb.tuner` returns: the drop-down lists, the results for the selected config, and a sweep."""

import threading
from typing import Any

import ipywidgets as widgets

from ..common import live_view
from ..declaring import Case, Impl
from ..isolation import gpu_lock
from ..tuning import CustomTimer, Store, Sweep, Trial, check_space_size
from ..views import Page
from ._choices import Choices, Selection
from ._job_queue import JobQueue
from ._reading import Reading, readings
from ._reading_pages import pages
from ._sweep_panel import SweepPanel

_STYLE = """<style>
.wb-tuner .widget-html-content { line-height: 1.5; overflow-x: auto }
.wb-tuner .widget-dropdown { margin-right: 12px }
.wb-tuner th { border-bottom: 1px solid var(--jp-border-color1) }
.wb-verdict, .wb-sweep { border-top: 1px solid var(--jp-border-color2); margin: 8px 0; padding-top: 8px }
.wb-tuner .xtick text, .wb-tuner .ytick text { fill: var(--jp-content-font-color1) !important }
</style>"""


class Tuner:
    """The panel that `tuner` returns. A notebook displays it, and code can drive it with `controls` and `buttons`."""

    def __init__(
        self, impls: list[Impl], narrow: Case, *, peers: bool, timeout: float, store: Store, timer: CustomTimer | None
    ) -> None:
        for impl in impls:
            check_space_size(impl)
        self._op, self._peers, self._timeout = impls[0].op, peers, timeout
        self._jobs, self._display_lock = JobQueue(), threading.Lock()
        self._choices = Choices(impls, narrow, self._refresh)
        self._sweep_panel = SweepPanel(store, self._select, timer=timer, timeout=timeout)
        self._verdict, self._assembly = widgets.HTML(), widgets.HTML()
        self._accordion = widgets.Accordion([self._assembly], titles=["Assembly of the chosen config"])
        title = widgets.HTML(_STYLE + self._title().html())
        self._box = widgets.VBox([title, self._choices, self._verdict, self._sweep_panel, self._accordion])
        self._box.add_class("wb-tuner")
        self._verdict.add_class("wb-verdict")
        self._sweep_panel.add_class("wb-sweep")
        self._assembly.add_class("wb-assembly")
        self._refresh()

    @property
    def controls(self) -> dict[str, widgets.Dropdown]:
        """The drop-down lists by name: "impl", "model", "case", "dtype", the batch size and each config parameter."""
        return self._choices.controls

    @property
    def buttons(self) -> dict[str, widgets.Button]:
        """The sweep's buttons by name: "start", which also resumes, "stop" and "export"."""
        return {name: getattr(self._sweep_panel, name) for name in ("start", "stop", "export")}

    @property
    def reading(self) -> Reading:
        """The results so far for the selected config: its `assembly`, its `report` or `error`, and its `bench`."""
        return self._reading

    @property
    def sweep(self) -> Sweep | None:
        """The sweep of the selected settings, or None until it has ended."""
        return self._sweep_panel.result

    def widget(self) -> widgets.Widget:
        """Return the panel as an ipywidgets widget, for use in a layout of your own."""
        return self._box

    def wait(self, timeout: float | None = None) -> "Tuner":
        """Block until the check, the timing and any sweep are done. Raises TimeoutError after `timeout` seconds."""
        if not all(jobs.wait(timeout) for jobs in (self._sweep_panel.jobs, self._jobs)):
            raise TimeoutError(f"the tuner is still working after {timeout:g} s")
        return self

    def _refresh(self) -> None:
        selection = self._choices.selection()
        self._sweep_panel.show(selection)
        with self._display_lock:
            self._selection = selection
            self._show(Reading(selection.case, selection.config))
        self._jobs.submit(lambda: self._read(selection))

    def _read(self, selection: Selection) -> None:
        with gpu_lock():
            for reading in readings(selection, self._peers, self._timeout):
                with self._display_lock:
                    if selection is not self._selection:
                        return
                    self._show(reading)

    def _show(self, reading: Reading) -> None:
        self._reading = reading
        self._verdict.value = "".join(page.html() for page in self._verdict_pages())
        waiting = Page("", [reading.no_assembly or "Compiling…"])
        self._assembly.value = waiting.html() if reading.assembly is None else reading.assembly._repr_html_()

    def _select(self, trial: Trial) -> None:
        size = self._selection.size
        self._choices.choose(({size: trial.case[size]} if size else {}) | trial.config)
        self._accordion.selected_index = 0

    def _title(self) -> Page:
        return Page(f"Tuner of {self._op.name}")

    def _verdict_pages(self) -> list[Page]:
        return pages(self._selection.impl.name, self._reading, self._sweep_panel.recorded)

    def _pages(self) -> list[Page]:
        return [self._title(), *self._verdict_pages(), self._sweep_panel.page()]

    def __repr__(self) -> str:
        return "\n".join(page.text() for page in self._pages())

    def _repr_html_(self) -> str:
        note = Page("", ["This is a static picture of the panel. Run the cell to get its controls."])
        return "".join(page.html() for page in [*self._pages(), note])

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return live_view(self._box)

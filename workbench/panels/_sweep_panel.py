"""The sweep section of the tuner: its buttons, its progress, and a heat map that fills in as trials finish."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch

from ..common import Progress
from ..declaring import label
from ..isolation import Cancelled, gpu_lock, yield_gpu_lock
from ..storage import recorded_trials
from ..tuning import Store, Sweep, SweepFailed, SweepSettings, Trial, run_sweep
from ..views import Page, draw_map, empty_map, map_caption, rejections, winners
from ._choices import Selection
from ._job_queue import JobQueue
from ._reading import error_text

_REDRAW_SECONDS = 0.3


@dataclasses.dataclass
class _Run(Progress):
    """The sweep of one selection's cases. It keeps its trials when it is stopped."""

    draw: Callable[[], None]
    state: str = "not started"
    trials: dict[tuple[str, str], Trial] = dataclasses.field(default_factory=dict)
    result: Sweep | None = None
    error: str = ""
    drawn_at: float = 0.0

    def note(self, trial: Trial) -> None:
        key = label(trial.case), label(trial.config)
        if trial.status != "not tried" or key not in self.trials:
            self.trials[key] = trial
        if trial.status != "not tried":
            if time.monotonic() - self.drawn_at > _REDRAW_SECONDS:
                self.draw()
                self.drawn_at = time.monotonic()
            yield_gpu_lock()


class SweepPanel(widgets.VBox):
    def __init__(self, store: Store, on_select: Callable[[Trial], None], **settings: Any) -> None:
        self._store, self._settings, self._on_select = store, settings, on_select
        self._runs: dict[str, _Run] = {}
        self._draw_lock, self.jobs = threading.RLock(), JobQueue()
        self._running: _Run | None = None
        self._cells: dict[tuple[str, str], Trial] = {}
        self.start = widgets.Button(description="Start sweep", button_style="primary")
        self.stop = widgets.Button(description="Stop", disabled=True)
        self.export = widgets.Button(description="Export table", disabled=True)
        self.path = widgets.Text(placeholder="a folder or .json file; by default, your tuned tables")
        self.path.layout.width = "340px"
        self.status, self.exported, self.outcome = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.figure = go.FigureWidget(empty_map())
        self.figure._config = self.figure._config | {"displayModeBar": False}
        self._frame = widgets.Box([self.figure], layout={"display": "block"})
        self.start.on_click(lambda _: self._start())
        self.stop.on_click(lambda _: self.jobs.cancel())
        self.export.on_click(lambda _: self._export())
        self.figure.data[0].on_click(lambda _, points, __: self._select(points))
        buttons = widgets.HBox([self.start, self.stop, self.export, self.path], layout={"flex_flow": "row wrap"})
        super().__init__([buttons, self.exported, self.status, self._frame, self.outcome])

    def show(self, selection: Selection) -> None:
        impl = selection.impl
        other_parameters = {name: value for name, value in selection.case.items() if name != selection.size}
        with self._draw_lock:
            self._selection = selection
            self._run = self._runs.setdefault(f"{impl.name} {label(other_parameters)}", _Run(self._draw))
            self.recorded = None if torch.cuda.is_available() else recorded_trials(impl, other_parameters)
            self._draw()

    @property
    def result(self) -> Sweep | None:
        return self._run.result

    def _start(self) -> None:
        with self._draw_lock:
            if self._running is None:
                selection, run = self._selection, self._run
                self._running, run.state, run.result, run.error = run, "running", None, ""
                self.jobs.submit(lambda: self._sweep(selection, run))
                self._draw()

    def _sweep(self, selection: Selection, run: _Run) -> None:
        try:
            with gpu_lock():
                settings = SweepSettings([selection.impl], selection.impl.op.cache, **self._settings)
                run.result = run_sweep(settings, selection.cases, self._store, progress=run, fresh=False)
            run.state = "finished"
        except Cancelled:
            run.state = "stopped"
        except SweepFailed as failure:
            run.state, run.result, run.error = "failed", failure.sweep, str(failure).partition("\n")[0].rstrip(":")
        except Exception as error:
            run.state, run.error = "failed", error_text(error)
        finally:
            with self._draw_lock:
                self._running = None
                self._draw()

    def _exportable(self) -> Sweep | None:
        finished = self._run.result if self._run.state == "finished" else None
        return finished if finished and finished.best else self.recorded

    def page(self) -> Page:
        run, trials = self._run, self._trials()
        tried = sum(trial.status != "not tried" for trial in trials)
        progress = f": {tried} of {len(trials)} trials so far" if run.state in ("running", "stopped") and trials else ""
        elsewhere = "A sweep with other settings is running." * (self._running not in (None, run))
        return Page(f"Sweep {run.state}{progress}", [run.error, elsewhere])

    def _trials(self) -> list[Trial]:
        return self._run.result.trials if self._run.result else list(self._run.trials.values())

    def _draw(self) -> None:
        with self._draw_lock:
            run, trials = self._run, self._trials()
            self.start.description = "Resume sweep" if run.state == "stopped" else "Start sweep"
            self.start.disabled, self.stop.disabled = self._running is not None, self._running is None
            self.export.disabled = self._exportable() is None
            caption = map_caption(trials, run.result, self.recorded, self._settings["timer"] is not None)
            self.status.value = self.page().html() + Page("", [caption]).html()
            recorded = self.recorded.trials if self.recorded else []
            self._cells = draw_map(self.figure, trials, recorded, self._selection.size)
            self._frame.layout.display = "block" if self._cells else "none"
            shown = run.result if run.result and run.result.best else self.recorded
            blocks = winners(shown, "Measured" if shown is run.result else "Recorded") if shown else []
            self.outcome.value = Page("", blocks).html() + rejections(trials or recorded)

    def _select(self, points: Any) -> None:
        if points.xs and (trial := self._cells.get((str(points.xs[0]), str(points.ys[0])))):
            self._on_select(trial)

    def _export(self) -> None:
        if (sweep := self._exportable()) is not None:
            origin = "the recorded sweep's" if sweep is self.recorded else "the"
            try:
                message = f"Wrote {origin} table to {sweep.export(self.path.value.strip() or None)}"
            except (ValueError, OSError) as error:
                message = f"Nothing was written: {error}"
            self.exported.value = Page("", [message]).html()

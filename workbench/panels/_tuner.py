"""The panel that `wb.tuner` returns. It connects the tuner's state to its widgets and to the notebook."""

import collections
import weakref
from typing import Any

import ipywidgets as widgets

from ..declaring import label
from ..tuning import Store, Sweep
from ..views import config_id
from ._cell_events import current_cell, watch_cells
from ._history import History
from ._output import LiveOutput
from ._reading import Options, Reading
from ._tuner_state import TunerState
from ._tuner_view import TunerView
from ._watcher import Watcher

# A cell may hold a kernel and its tuner, so the history belongs to the cell and the op, and outlives one panel.
_histories: dict[tuple[str, str], History] = collections.defaultdict(History)
# The latest panel for each set of arguments.
_latest: weakref.WeakValueDictionary[tuple[str, ...], "Tuner"] = weakref.WeakValueDictionary()


class Tuner:
    """The panel that `tuner` returns. A notebook displays it, and code can drive it with `controls` and `buttons`."""

    def __init__(self, watcher: Watcher, options: Options, store: Store) -> None:
        op, cell = watcher.impls[0].op, current_cell()
        history = _histories[cell, op.name] if cell else History()
        self._state = state = TunerState(watcher, options, store, history, self._draw)
        self._view = view = TunerView(state.title)
        self._output = LiveOutput(view, self._receive)
        view.start.on_click(lambda _: state.act(self._start))
        view.stop.on_click(lambda _: state.act(self._stop))
        view.export.on_click(lambda _: state.act(self._export))
        view.profile.on_click(lambda _: state.act(self._profile))
        view.tabs.observe(self._tab_opened, "selected_index")
        key = op.name, label(watcher.narrow), str(store.path), *watcher.codes
        if earlier := _latest.get(key):  # two sweeps would time every config twice
            earlier._state.sweeper.jobs.cancel()
        _latest[key] = self
        state.refresh()
        watch_cells(state.pause, state.resume, self._close)

    @property
    def controls(self) -> dict[str, widgets.Dropdown]:
        """The drop-down lists by name: "impl", "model", "case", "dtype", the batch size and each config parameter."""
        return self._current().choices.controls

    @property
    def buttons(self) -> dict[str, widgets.Button]:
        """The sweep's buttons by name: "start", which also resumes, "stop" and "export"."""
        return {name: getattr(self._view, name) for name in ("start", "stop", "export")}

    @property
    def reading(self) -> Reading:
        """The results so far for the selected config: its `assembly`, its `report` or `error`, and its `bench`."""
        with self._state.lock:
            return self._current().reading

    @property
    def sweep(self) -> Sweep | None:
        """The sweep of the selected implementation and case, or None until it has ended."""
        with self._state.lock:
            return self._current().sweeper.runs[0].result

    def widget(self) -> widgets.Widget:
        """Return the panel as an ipywidgets widget, for use in a layout of your own."""
        return self._view

    def wait(self, timeout: float | None = None) -> "Tuner":
        """Block until the check, the timing and any sweep are done. Raises TimeoutError after `timeout` seconds."""
        state = self._current()
        if not all(jobs.wait(timeout) for jobs in (state.sweeper.jobs, state.reader.jobs, state.reader.profile_jobs)):
            raise TimeoutError(f"the tuner is still working after {timeout:g} s")
        with state.lock:
            self._output.send_still()  # a notebook that is run without a browser heeds only the running cell's updates
        return self

    def _current(self) -> TunerState:
        """A notebook reports edits after each cell. This also catches those within a cell, or outside a notebook."""
        self._state.resume()
        return self._state

    def _start(self) -> None:
        if not self._state.error:
            self._state.sweeper.start()

    def _stop(self) -> None:
        if self._state.sweeper.running:
            self._state.sweeper.jobs.cancel()
        else:
            self._state.reader.stop()

    def _export(self) -> None:
        self._state.sweeper.export(self._view.path.value.strip() or None)
        if self._state.selection.impl.op.table_case:  # the table may have changed the incumbent
            self._state.refresh()

    def _profile(self) -> None:
        if not self._view.profile.disabled:
            self._state.reader.start_profile()

    def _tab_opened(self, _: Any) -> None:
        if self._view.open_tab == "Profile" and not self._state.reader.profile:
            self._state.act(self._profile)

    def _receive(self, message: dict[str, Any]) -> None:
        state, action = self._state, message["action"]
        with state.lock:
            if action == "choose":
                rows = (
                    trial for trial in state.sweeper.trials() if config_id(trial.impl, trial.config) == message["row"]
                )
                state.choices.choose(message["size"], next(rows, None))
            elif action == "best":
                state.choices.choose(None, state.summary().best)
            elif action == "again":
                state.refresh()
            elif action == "details":
                self._view.show_tab("Check")
            elif action == "removed":  # with its Stop button
                state.sweeper.jobs.cancel()

    def _close(self) -> None:
        with self._state.lock:
            self._state.sweeper.jobs.cancel()
            self._state.reader.stop()
            self._output.close()

    def _draw(self) -> None:
        snapshot = self._state.snapshot()
        self._view.set_choices(self._state.choices)
        self._view.draw(self._state, snapshot)
        self._output.set_still(snapshot.text(), snapshot.html())

    def __repr__(self) -> str:
        with self._state.lock:
            return self._current().snapshot().text()

    def _repr_html_(self) -> str:
        with self._state.lock:
            return self._current().snapshot().html()

    def _ipython_display_(self) -> None:
        with self._state.lock:
            self._current()
            self._output.display()

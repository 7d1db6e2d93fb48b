"""All that the tuner knows about the current selection, kept in step with the code."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from ..tuning import Store
from ..views import Page, SpeedMap, Tile, config_id, tiles_html
from ._choices import Choices, Selection
from ._history import History, Version
from ._output import close_all
from ._reader import Reader
from ._reading import Options, Reading, error_text
from ._summary import Summary
from ._sweeper import Sweeper
from ._watcher import Code, Watcher

_REDRAW_SECONDS = 0.4
_ROWS_IN_A_STILL = 8


@dataclass(frozen=True)
class Snapshot:
    """The panel's first screen at one moment."""

    title: Page
    notes: list[str]
    case: str
    tiles: list[Tile]
    status: Page
    map: SpeedMap
    legend: str

    def text(self) -> str:
        tiles = [tile.text() for tile in self.tiles]
        return "\n".join(filter(None, [self.title.text(), *tiles, *self.notes, self.case, self.status.text()]))

    def html(self) -> str:
        heading = Page(self.title.headline, [self.case, *self.notes]).html()
        parts = [
            heading,
            tiles_html(self.tiles, False),
            self.status.html(),
            self.map.html(_ROWS_IN_A_STILL),
            self.legend,
        ]
        return f"<div>{''.join(parts)}</div>"


class TunerState:
    """Every change happens under `lock`, and ends with a call of `on_change`.

    `error` says why the edited code no longer fits the tuner's arguments. Nothing else is shown while it is set.
    """

    def __init__(
        self, watcher: Watcher, options: Options, store: Store, history: History, on_change: Callable[[], None]
    ) -> None:
        self._watcher, self._history, self._on_change = watcher, history, on_change
        self._impls, self._is_redraw_due = watcher.impls, False
        self.lock, self.error, self.notes = threading.RLock(), "", watcher.notes
        self.title = Page(f"Tuner of {watcher.impls[0].op.name}")
        self.choices = Choices(watcher.impls, watcher.narrow, self.refresh)
        self.reader = Reader(options, self._publish)
        self.sweeper = Sweeper(store, options, self._redraw_soon, lambda: self.act(lambda: None))
        self._has_timer = options.timer is not None
        self._versions: dict[str, list[Version]] = {}
        self._add_versions()

    def _add_versions(self) -> None:
        self._versions |= {name: self._history.add(code) for name, code in self._watcher.codes.items()}

    @property
    def versions(self) -> list[Version]:
        return self._versions[self.selection.impl.name]

    @property
    def reading(self) -> Reading:
        """The reader's result, unless a sweep has rejected the config, perhaps on another size."""
        reading, run = self.reader.reading, self.sweeper.runs[0]
        fault = run.faults(with_readings=False).get(config_id(self.selection.impl.name, reading.config))
        is_config_known = reading.assembly is not None or reading.no_assembly
        if fault and is_config_known and not reading.error:
            return reading._rejected(f"A sweep rejected this config ({fault.cause}): {fault.reason}")
        return reading

    def follow(self) -> None:
        """Start afresh if the code has changed."""
        with self.lock:
            try:
                has_changed = self._watcher.update()
                if self._watcher.impls is not self._impls:
                    self._replace_choices()
                error = ""
            except Exception as raised:
                has_changed, error = False, error_text(raised)
            before, self.error, self.notes = (self.error, self.notes), error, self._watcher.notes
            if has_changed or before[0] != error:
                self._add_versions()
                self.refresh()
            elif before[1] != self.notes:
                self._on_change()

    def pause(self) -> None:
        with self.lock:
            self.reader.pause()

    def resume(self) -> None:
        """Catch up with the code, and take again a reading that `pause` ended."""
        with self.lock:
            self.follow()
            if self.reader.is_paused:
                self.refresh()

    def _replace_choices(self) -> None:
        def changed() -> None:
            if self.choices is choices:
                self.refresh()

        old, choices = self.choices, Choices(self._watcher.impls, self._watcher.narrow, changed)
        choices.copy_selection(old)
        self.choices, self._impls = choices, self._watcher.impls
        close_all(old)

    def refresh(self) -> None:
        """Drop the reading, and take a new one of what the lists select."""
        with self.lock:
            self.selection = selection = self.choices.selection()
            if self.error:
                self.sweeper.show(selection, {impl.name: Code(impl, "", "") for impl in self._impls})
                self.reader.fail(selection, self.error)
            else:
                self.sweeper.show(selection, self._watcher.codes)
                self.reader.read(selection, [impl for impl in self._impls if impl is not selection.impl])
            self._on_change()

    def act(self, action: Callable[[], None]) -> None:
        """Do something to the code as it is now, and show the outcome."""
        with self.lock:
            self.follow()
            action()
            self._on_change()

    def _publish(self, selection: Selection, change: Callable[[], None]) -> None:
        """A cell may have edited the code while the worker ran, and the result would then be of neither version."""
        with self.lock:
            self.follow()
            if selection is self.selection:
                change()
                if self.reader.reading.is_done:
                    self.sweeper.runs[0].note_reading(self.reader.reading)
                self._on_change()

    def _redraw_soon(self) -> None:
        def redraw() -> None:
            with self.lock:
                self._is_redraw_due = False
                self._on_change()

        if not self._is_redraw_due:
            self._is_redraw_due, timer = True, threading.Timer(_REDRAW_SECONDS, redraw)
            timer.daemon = True
            timer.start()

    def summary(self) -> Summary:
        trials, recorded = self.sweeper.trials(), self.sweeper.recorded
        return Summary(self.selection, self.reading, trials, recorded, self.versions, self._has_timer)

    def snapshot(self) -> Snapshot:
        """This also enters the verdict and the time in the history."""
        summary, selection = self.summary(), self.selection
        if not self.error and (summary.reading.is_done or summary.reading.error):
            self.versions[-1].note(selection, summary.result)
        size = selection.case[selection.size] if selection.size else None
        speed_map = SpeedMap(summary.trials, selection.size, summary.row, size)
        case = summary.result.case and f"At {summary.result.case}."
        legend = speed_map.legend(summary.origin)
        return Snapshot(self.title, self.notes, case, summary.tiles(), self.sweeper.status(), speed_map, legend)

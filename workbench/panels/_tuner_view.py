"""The tuner's widgets and their layout. Only ipywidgets' own widgets draw, so nothing depends on a script's timing."""

from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ..common import Displayable
from ..views import Page, rejections, tiles_html
from ._details import check_details, provenance, timing_details
from ._history import Version, diff_html, history_page
from ._tuner_state import Snapshot, TunerState

_STYLE = f"<style>{Path(__file__).with_name('tuner.css').read_text(encoding='utf-8')}</style>"
_WRAPPED = {"flex_flow": "row wrap"}
_TABS = ("Map", "History", "Check", "Timings", "Assembly", "Profile", "Rejected", "Provenance")
_NO_MAP = "Start a sweep to compare all the configs here. Then click a cell to choose its config and size."
_NO_PROFILE = "Nsight Compute says what limits a config, once it has passed its check. That takes about 15 s."


def _html(css_class: str, value: str = "") -> widgets.HTML:
    return widgets.HTML(value).add_class(css_class)


class _DiffView(widgets.VBox):
    """Two lists of versions, and the diff between them. A new version is compared with the one before it."""

    def __init__(self) -> None:
        self._versions: list[Version] = []
        layout, style = {"width": "max-content"}, {"description_width": "initial"}
        self.old, self.new = (widgets.Dropdown(description=d, layout=layout, style=style) for d in ("diff from", "to"))
        self._diff = widgets.HTML()
        super().__init__([widgets.HBox([self.old, self.new]), self._diff])
        for control in (self.old, self.new):
            control.observe(self._draw, "index")

    def show(self, versions: list[Version]) -> None:
        if list(map(id, versions)) != list(map(id, self._versions)):
            self._versions = []
            for control, back in ((self.old, 2), (self.new, 1)):
                control.options = [f"v{version.number}" for version in versions]
                control.index = max(0, len(versions) - back)
            self._versions = list(versions)
        self._draw()

    def _draw(self, _: Any = None) -> None:
        if self._versions:
            self._diff.value = diff_html(self._versions[self.old.index], self._versions[self.new.index])


class TunerView(widgets.VBox):
    def __init__(self, title: Page) -> None:
        self._title, self._top = _html("wb-title", _STYLE + title.html()), widgets.HBox(layout=_WRAPPED)
        self.tiles, self.status, self.legend = _html("wb-tiles"), _html("wb-status"), widgets.HTML()
        self.start = widgets.Button(description="Start sweep", button_style="primary")
        self.stop = widgets.Button(description="Stop")
        self.export = widgets.Button(description="Export table")
        self.profile = widgets.Button(description="Profile this config")
        tooltip = "A folder or a .json file. By default the table goes to your tuned tables."
        self.path = widgets.Text(placeholder="to your tuned tables", tooltip=tooltip, layout={"width": "160px"})
        self.diff = _DiffView()
        self._drawn: dict[str, Displayable | str] = {}
        self.panes = {name: _html("wb-map-pane" if name == "Map" else f"wb-{name.lower()}") for name in _TABS}
        extras = {"Map": [self.legend], "History": [self.diff], "Profile": [self.profile]}
        pages = [widgets.VBox([pane, *extras.get(name, [])]).add_class("wb-pane") for name, pane in self.panes.items()]
        self.tabs = widgets.Tab(pages, titles=_TABS)
        sweep = widgets.HBox([self.start, self.stop, self.export, self.path, self.status], layout=_WRAPPED)
        super().__init__([self._top, self.tiles, sweep.add_class("wb-sweep"), self.tabs])
        self.add_class("wb-tuner")

    def set_choices(self, choices: widgets.Widget) -> None:
        self._top.children = [self._title, choices]

    def show_tab(self, tab: str) -> None:
        self.tabs.selected_index = _TABS.index(tab)

    @property
    def open_tab(self) -> str:
        return _TABS[self.tabs.selected_index or 0]

    def draw(self, state: TunerState, snapshot: Snapshot) -> None:
        notes = "".join(f'<div class="wb-note">{escape(note)}</div>' for note in state.notes)
        self.tiles.value = notes + tiles_html(snapshot.tiles, is_live=True)
        self.status.value = snapshot.status.html()
        self.panes["Map"].value = snapshot.map.html() or Page("", [_NO_MAP]).html()
        self.legend.value = snapshot.legend
        self._draw_buttons(state)
        self._draw_details(state)

    def _draw_buttons(self, state: TunerState) -> None:
        sweeper, reading = state.sweeper, state.reading
        self.start.description = "Resume sweep" if sweeper.state == "stopped" else "Start sweep"
        self.start.disabled = bool(sweeper.running or state.error)
        self.stop.disabled = not (sweeper.running or state.reader.is_busy)
        self.export.disabled = not sweeper.exportable()
        self.profile.disabled = state.reader.is_profiling or not reading.is_done or bool(reading.error)

    def _draw_details(self, state: TunerState) -> None:
        reading, runs, profile = state.reading, state.sweeper.runs, state.reader.profile
        faults = [fault for run in runs for fault in run.faults().values()]
        waiting = reading.no_assembly or ("Compiling was stopped." if reading.is_stopped else "Compiling…")
        shown = {
            "History": history_page(state.versions, state.selection),
            "Check": check_details(reading),
            "Timings": timing_details(state.selection.impl.name, reading, runs),
            "Provenance": provenance(state),
        }
        for name, page in shown.items():
            self.panes[name].value = page.html()
        self.panes["Rejected"].value = rejections(faults) or Page("", ["No config has been rejected."]).html()
        self._draw_result("Assembly", reading.assembly or waiting)
        self._draw_result("Profile", profile or _NO_PROFILE)
        self.diff.show(state.versions)
        counts = {"History": len(state.versions) if state.versions[1:] else 0, "Rejected": len(faults)}
        self.tabs.titles = tuple(f"{name} ({counts[name]})" if counts.get(name) else name for name in _TABS)

    def _draw_result(self, tab: str, result: Displayable | str) -> None:
        """These are slow to draw, so each is drawn once."""
        if self._drawn.get(tab) is not result:
            self._drawn[tab] = result
            self.panes[tab].value = Page("", [result]).html() if isinstance(result, str) else result._repr_html_()

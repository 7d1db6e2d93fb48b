"""How fast the chosen config is, beside the best peer, the floor, the incumbent and the last version."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..declaring import label, plain
from ..tuning import Sweep, Trial
from ..views import NONE_RECORDED, Tile, config_id, microseconds
from ._choices import Selection
from ._history import Version
from ._reading import CHOSEN, Reading


@dataclass
class Speed:
    """`timed` has the map's trials of the selected case, and `recorded` is their sweep if it did not run here."""

    selection: Selection
    reading: Reading
    timed: list[Trial]
    recorded: Sweep | None
    earlier: list[Version]

    @cached_property
    def _rows(self) -> dict[str, dict[str, Any]]:
        return {row["impl"]: row for row in self.reading.bench._rows} if self.reading.bench else {}

    @cached_property
    def _own_row(self) -> dict[str, Any] | None:
        """The benchmark's row for the chosen config. A recording has only the incumbent of its day."""
        bench, name = self.reading.bench, self.selection.impl.name
        if bench is None or not bench.recorded:
            return self._rows.get(CHOSEN if self.selection.config else name)
        wanted = plain(self.reading.config).items()
        is_recorded = any(timing.impl == name and wanted <= timing.config.items() for timing in bench.timings)
        return self._rows[name] if is_recorded else None

    @cached_property
    def us(self) -> float | None:
        if self.reading.report is None:
            return None
        if self._own_row:
            return self._own_row["us"]
        row = config_id(self.selection.impl.name, self.reading.config)
        in_recording = (
            trial.us for trial in self.timed if self.recorded and config_id(trial.impl, trial.config) == row
        )
        return self.reading.timer_us or next(in_recording, None)

    def tile(self) -> Tile:
        bench, own = self.reading.bench, self._own_row
        if self.us is None:
            return self._untimed_tile()
        tile = Tile("time", f"{microseconds(self.us)} us", [self._against_incumbent(), self._against_last_version()])
        if bench and own:
            tile.aside, tile.bars = self._against_peer(own), self._bars(self.us)
            tile.lines.append(f"Recorded on {bench.machine.card}." * bench.recorded)
            if self.recorded and self.recorded.method != bench.method:
                tile.lines.append(f"Timed {bench.method}, unlike the map.")
        elif self.recorded:  # the recorded peers are from another run, so they are drawn but give no ratio
            tile.bars = self._bars(self.us) if bench and bench.method == self.recorded.method else []
            tile.lines.append(f"Recorded on {self.recorded.machine.card}.")
            if not tile.bars:
                tile.lines.append("No peers were recorded in the same way.")
        else:
            tile.lines.append("By your timer.")
        return tile

    def _untimed_tile(self) -> Tile:
        reading = self.reading
        if not reading.is_done:
            return Tile("time", "Not timed" if reading.is_stopped else "Timing…")
        if reading.bench is not None and not reading.bench.recorded:
            return Tile("time", "Not timed", reading.bench.left_out[:1])
        return Tile("time", "Not timed", [NONE_RECORDED])

    def _bars(self, us: float) -> list[tuple[str, float]]:
        rows = list(self._rows.values())
        peers = sorted((row for row in rows if row["peer"]), key=lambda row: row["us"])[:1]
        bars = [(row["impl"] + " (wrong)" * bool(row["fault"]), row["us"]) for row in peers]
        return [("this config", us), *bars, *(("floor", row["floor_us"]) for row in rows[:1])]

    def _against_peer(self, own: dict[str, Any]) -> str:
        if not self._rows[own["baseline"]]["peer"]:
            return ""
        if own["verdict"] in ("same", "unresolved"):
            return ", level with the best peer" if own["verdict"] == "same" else ", within noise of the best peer"
        return f", {max(own['ratio'], 1 / own['ratio']):.2f}x {own['verdict']} than the best peer"

    def _against_incumbent(self) -> str:
        bench, name = self.reading.bench, self.selection.impl.name
        timings = {timing.impl: timing for timing in bench.timings} if bench else {}
        if bench is None or not {CHOSEN, name} <= timings.keys():
            return ""
        ratio = bench._ratio(timings[name], timings[CHOSEN])
        return f"Against the incumbent: {ratio.value:.2f}x, {ratio.verdict}."

    def _against_last_version(self) -> str:
        for version in reversed(self.earlier):
            result = version.result_at(self.selection)
            if result and result.us and result.config == label(self.reading.config):
                return f"Version {version.number} took {microseconds(result.us)} us."
        return ""

    def trials(self) -> list[Trial]:
        """The reading's times of the op's own implementations, in the form that a sweep gives them."""
        reading = self.reading
        chosen = Trial(self.selection.impl.name, plain(reading.case), plain(reading.config), "timed", reading.timer_us)
        if reading.bench is None:
            return [chosen] if chosen.us else []
        own = [(t, self._rows[t.impl]["us"]) for t in reading.bench.timings if not self._rows[t.impl]["peer"]]
        return [
            replace(chosen, us=us) if t.impl == CHOSEN else Trial(t.impl, t.case, t.config, "timed", us)
            for t, us in own
        ]

"""The tuner's three answers: is the config right, how fast is it, and what is the best config so far."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..common import Machine, paired_ratio
from ..declaring import label, plain
from ..tuning import Sweep, Trial
from ..views import NONE_RECORDED, Tile, config_id, count, fastest, microseconds
from ._choices import Selection
from ._history import Result, Version
from ._reading import CHOSEN, Reading

_VERDICTS = {
    "passed": "No mismatch",
    "compiled": "Compiles, but running it needs a GPU",
    "too large": "Not run: too large for a CPU",
    "unsupported": "Not run: the case is not supported",
    "missing": "Not run: it is not installed",
}
_MAX_ERROR_LINES = 4


@dataclass
class Summary:
    """`trials` are the map's. `recorded` is the sweep that they come from, if they were not timed here."""

    selection: Selection
    reading: Reading
    trials: list[Trial]
    recorded: Sweep | None
    versions: list[Version]
    has_timer: bool

    @property
    def verdict(self) -> str:
        reading = self.reading
        if reading.error or reading.is_done:
            return "Rejected" if reading.error else _VERDICTS[reading._status]
        if reading.is_stopped:
            return "Stopped before the check ended"
        return "Checking…" if reading.report is None else "Checking other layouts…"

    @property
    def row(self) -> str:
        """The chosen config's row of the map."""
        return config_id(self.selection.impl.name, self.reading.config)

    @property
    def result(self) -> Result:
        return Result(self.verdict, self._us, label(self.reading.case), label(self.reading.config))

    @property
    def origin(self) -> str:
        """Where the map's times come from."""
        if self.recorded:
            return _recorded_on(self.recorded.machine)
        return "by your timer" if self.has_timer else "measured here"

    def tiles(self) -> list[Tile]:
        return [self._verdict_tile(), *([] if self.reading.error else [self._time_tile()]), self._best_tile()]

    def _verdict_tile(self) -> Tile:
        reading, impl = self.reading, self.selection.impl.name
        subject = f"{impl}({label(reading.config)}), version {self.versions[-1].number}"
        if reading.error:
            return Tile(
                "verdict",
                self.verdict,
                [subject, _abridged(reading.error)],
                "bad",
                action=("Details", "details"),
                width=2,
            )
        if reading.is_stopped:
            return Tile("verdict", self.verdict, [subject], action=("Check again", "again"))
        if reading.report is None or not reading.is_done:
            return Tile("verdict", self.verdict, [subject])
        report, is_right = reading.report, reading._status == "passed"
        passed = f"Passed {count(report.passed, 'case')} on {'the GPU' if report.card else 'the CPU'}." * is_right
        refused = dict.fromkeys(variant for outcome in report.outcomes for variant in outcome.refused)
        lines = [subject, passed, f"It refuses {', '.join(refused)}." if refused else ""]
        return Tile("verdict", self.verdict, lines, "good" if is_right else "plain")

    @cached_property
    def _bench_rows(self) -> dict[str, dict[str, Any]]:
        return {row["impl"]: row for row in self.reading.bench._rows} if self.reading.bench else {}

    @cached_property
    def _own_row(self) -> dict[str, Any] | None:
        """The benchmark's row for the chosen config. A recording has only the incumbent of its day."""
        bench, name = self.reading.bench, self.selection.impl.name
        if bench is None or not bench.recorded:
            return self._bench_rows.get(CHOSEN if self.selection.config else name)
        wanted = plain(self.reading.config).items()
        return (
            self._bench_rows[name]
            if any(t.impl == name and wanted <= t.config.items() for t in bench.timings)
            else None
        )

    @cached_property
    def _at_case(self) -> list[Trial]:
        case = plain(self.selection.case)
        return [trial for trial in self.trials if trial.us and trial.case == case]

    @cached_property
    def _us(self) -> float | None:
        if self.reading.error or self.reading.report is None:
            return None
        if self._own_row or self.reading.timer_us:
            return self._own_row["us"] if self._own_row else self.reading.timer_us
        return next((t.us for t in self._at_case if self.recorded and config_id(t.impl, t.config) == self.row), None)

    def _time_tile(self) -> Tile:
        reading, us, own = self.reading, self._us, self._own_row
        if us is None:
            if not (reading.is_done or reading.is_stopped):
                return Tile("time", "Timing…")
            is_unrecorded = (
                reading.is_done and reading.report is not None and not (reading.report.card or self.has_timer)
            )
            reasons = reading.bench.left_out[:1] if reading.bench else []
            return Tile("time", "Not timed", [NONE_RECORDED] if is_unrecorded else [*reasons])
        if own is None or reading.bench is None:
            # The recorded peers are from another run, so they are drawn but give no ratio.
            is_alike = reading.bench and self.recorded and reading.bench.method == self.recorded.method
            lines = [self._against_last_version(), _sentence(self.origin)]
            return Tile("time", f"{microseconds(us)} us", lines, bars=self._bars(us) if is_alike else [])
        origin = _sentence(_recorded_on(reading.bench.machine)) if reading.bench.recorded else ""
        lines = [self._against_incumbent(), self._against_last_version(), origin]
        return Tile("time", f"{microseconds(us)} us", lines, bars=self._bars(us), aside=self._against_peer(own))

    def _bars(self, us: float) -> list[tuple[str, float]]:
        rows = list(self._bench_rows.values())
        peers = sorted((row for row in rows if row["peer"]), key=lambda row: row["us"])[:1]
        bars = [(row["impl"] + " (wrong)" * bool(row["fault"]), row["us"]) for row in peers]
        return [("this config", us), *bars, *(("floor", row["floor_us"]) for row in rows[:1])]

    def _against_peer(self, own: dict[str, Any]) -> str:
        if not self._bench_rows[own["baseline"]]["peer"]:
            return ""
        if own["verdict"] in ("same", "unresolved"):
            return ", level with the best peer"
        return f", {max(own['ratio'], 1 / own['ratio']):.2f}x {own['verdict']} than the best peer"

    def _against_incumbent(self) -> str:
        bench = self.reading.bench
        timings = {timing.impl: timing for timing in bench.timings} if bench else {}
        if bench is None or not {CHOSEN, self.selection.impl.name} <= timings.keys():
            return ""
        ratio = paired_ratio(bench._samples(timings[self.selection.impl.name]), bench._samples(timings[CHOSEN]))
        return f"Against the incumbent: {ratio.value:.2f}x, {ratio.verdict}."

    def _against_last_version(self) -> str:
        for version in reversed(self.versions[:-1]):
            if (
                (result := version.result_at(self.selection))
                and result.us
                and result.config == label(self.reading.config)
            ):
                return f"Version {version.number} took {microseconds(result.us)} us."
        return ""

    @cached_property
    def best(self) -> Trial | None:
        """The fastest config at the selected case, of those that a sweep or the reading has timed by one method."""
        swept = {config_id(t.impl, t.config) for t in self.trials if t.us is None and t.status == "rejected"}
        swept |= {config_id(trial.impl, trial.config) for trial in self._at_case}
        unswept = [trial for trial in self._reading_trials() if config_id(trial.impl, trial.config) not in swept]
        return min(filter(None, [fastest(self._at_case), *unswept]), key=lambda trial: trial.us or 0, default=None)

    def _reading_trials(self) -> list[Trial]:
        reading, name, case = self.reading, self.selection.impl.name, plain(self.selection.case)
        if reading.timer_us:
            return [Trial(name, case, plain(reading.config), "timed", reading.timer_us)]
        if reading.bench is None or self._is_bench_apart():
            return []
        return [
            Trial(name, case, plain(reading.config), "timed", row["us"])
            if timing.impl == CHOSEN
            else Trial(timing.impl, case, timing.config, "timed", row["us"])
            for timing in reading.bench.timings
            if not (row := self._bench_rows[timing.impl])["peer"]
        ]

    def _is_bench_apart(self) -> bool:
        """Whether the map has times that cannot be ranked together with the benchmark's."""
        return bool(self._at_case) and (self.has_timer or self.recorded is not None)

    def _best_tile(self) -> Tile:
        if (best := self.best) is None or best.us is None:
            return Tile("best", "No best config yet", ["Nothing has been timed at this size."])
        is_chosen = config_id(best.impl, best.config) == self.row
        if best.is_winner:
            basis = f"The fastest of {count(len(self._at_case), 'config')}, {self.origin}."
        else:
            basis = "Its time is rough until the sweep ends." if best in self._at_case else "No sweep has timed it yet."
        lines = [label(best.config), "It is the chosen config. " * is_chosen + basis]
        headline = f"Best so far: {best.impl}, {microseconds(best.us)} us"
        return Tile("best", headline, lines, action=None if is_chosen else ("Choose", "best"))


def _recorded_on(machine: Machine) -> str:
    return f"recorded on {machine.card}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _abridged(error: str) -> str:
    """A mismatch starts with what matters, and a compiler's message ends with it."""
    lines = [line for line in error.splitlines() if line.strip()]
    if " is wrong: " in lines[0]:
        return "\n".join(
            [lines[0], *(line.strip() for line in lines if line.lstrip().startswith(("pattern:", "variant:")))]
        )
    return "\n".join(lines if len(lines) <= _MAX_ERROR_LINES else [lines[0], *lines[1 - _MAX_ERROR_LINES :]])

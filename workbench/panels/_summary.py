"""The tuner's three answers: is the config right, how fast is it, and what is the best config so far."""

import re
from dataclasses import dataclass
from functools import cached_property

from ..declaring import label, plain
from ..tuning import Sweep, Trial
from ..views import Tile, config_id, count, fastest, microseconds
from ._choices import Selection
from ._history import Result, Version
from ._reading import Reading
from ._speed import Speed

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
        return Result(self.verdict, self._speed.us, label(self.reading.case), label(self.reading.config))

    @property
    def origin(self) -> str:
        """Where the map's times come from."""
        if self.recorded:
            return f"recorded on {self.recorded.machine.card}"
        return "by your timer" if self.has_timer else "measured here"

    def tiles(self) -> list[Tile]:
        return [self._verdict_tile(), *([] if self.reading.error else [self._speed.tile()]), self._best_tile()]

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
    def _timed(self) -> list[Trial]:
        case = plain(self.selection.case)
        return [trial for trial in self.trials if trial.us and trial.case == case]

    @cached_property
    def _speed(self) -> Speed:
        return Speed(self.selection, self.reading, self._timed, self.recorded, self.versions[:-1])

    @cached_property
    def best(self) -> Trial | None:
        """The fastest config at the selected case, of those that a sweep or the reading has timed by one method."""
        is_comparable = not self._timed or self.reading.bench is None or not (self.has_timer or self.recorded)
        rejected = [trial for trial in self.trials if trial.status == "rejected" and trial.cause != "unsupported"]
        swept = {config_id(trial.impl, trial.config) for trial in [*self._timed, *rejected]}
        unswept = [t for t in self._speed.trials() if is_comparable and config_id(t.impl, t.config) not in swept]
        return min(filter(None, [fastest(self._timed), *unswept]), key=lambda trial: trial.us or 0, default=None)

    def _best_tile(self) -> Tile:
        if (best := self.best) is None or best.us is None:
            return Tile("best", "No best config yet", ["Nothing has been timed at this size."])
        is_chosen = config_id(best.impl, best.config) == self.row
        if best.is_winner:
            basis = f"The best of {count(len(self._timed), 'config')}, {self.origin}."
        else:
            basis = "Its time is rough until the sweep ends." if best in self._timed else "No sweep has timed it yet."
        lines = [label(best.config), "It is the chosen config. " * is_chosen + basis]
        headline = f"Best so far: {best.impl}, {microseconds(best.us)} us"
        return Tile("best", headline, lines, action=None if is_chosen else ("Choose", "best"))


def _abridged(error: str) -> str:
    """A mismatch starts with what matters, and a compiler's message ends with it."""
    first, *rest = [line for line in error.splitlines() if line.strip()]
    if " is wrong: " in first:
        rest = [line.strip() for line in rest if re.match(r"\s*(pattern:|variant:\s+(?!\s|as given))", line)]
    return "\n".join([first, *rest[1 - _MAX_ERROR_LINES :]])

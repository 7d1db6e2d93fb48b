"""The samples of a benchmark, and what follows from them."""

import functools
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..common import Machine, Ratio, Saved, paired_ratio, perform, unpaired_ratio
from ..declaring import label
from ._floors import Floors

if TYPE_CHECKING:
    import pandas as pd

# Within this factor of the floor, tuning has nothing left to find.
_AT_FLOOR = 1.1


@dataclass(frozen=True)
class Candidate:
    """`source` is a hash of our code, or a peer's version. `colour` is its place among its op's own or peers."""

    name: str
    is_peer: bool
    source: str
    colour: int


@dataclass(frozen=True)
class Timing:
    """`cold` and `warm` hold microseconds a call, one sample a round. `fault` is set for a peer that is wrong."""

    impl: str
    case: dict[str, Any]
    config: dict[str, Any]
    nbytes: int
    cold: list[float]
    warm: list[float]
    host_us: float
    launches: int
    fault: str = ""


@dataclass(frozen=True)
class Change:
    """`ratio` is the old time over the new."""

    impl: str
    case: dict[str, Any]
    old_us: float
    new_us: float
    ratio: Ratio


@dataclass(frozen=True, repr=False)
class Bench(Saved):
    """`cache` says which samples the ratios use. `recorded` marks results from an earlier run on a GPU."""

    op: str
    machine: Machine
    cache: str
    floors: Floors | None = None
    entrants: list[Candidate] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    recorded: bool = False

    def _samples(self, timing: Timing) -> list[float]:
        return timing.cold if self.cache == "cold" else timing.warm

    def _us(self, timing: Timing) -> float:
        return statistics.median(self._samples(timing))

    def _by_case(self) -> list[list[Timing]]:
        cases: dict[str, list[Timing]] = {}
        for timing in self.timings:
            cases.setdefault(label(timing.case), []).append(timing)
        return list(cases.values())

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        peers = {entrant.name for entrant in self.entrants if entrant.is_peer}
        rows = []
        for timings in self._by_case():
            assert self.floors is not None
            baseline = min((t for t in timings if t.impl in peers), key=self._us, default=timings[0])
            for timing in timings:
                us, floor = self._us(timing), self.floors.us(timing.nbytes, self.cache)
                ratio = paired_ratio(self._samples(baseline), self._samples(timing))
                rows.append({
                    "case": label(timing.case), "impl": timing.impl, "peer": timing.impl in peers,
                    "us": us, "gbps": timing.nbytes / us / 1000, "nbytes": timing.nbytes,
                    "floor_us": floor, "at_floor": us <= _AT_FLOOR * floor,
                    "baseline": baseline.impl, "ratio": ratio.value, "low": ratio.low, "high": ratio.high,
                    "verdict": "baseline" if timing is baseline else ratio.verdict,
                    "cold_us": statistics.median(timing.cold), "warm_us": statistics.median(timing.warm),
                    "host_us": timing.host_us, "launches": timing.launches,
                    "config": label(timing.config), "fault": timing.fault, "parameters": timing.case,
                })  # fmt: skip
        return rows

    @property
    def frame(self) -> "pd.DataFrame":
        """A row for each implementation and case. `ratio` is to the case's fastest peer; above 1 is faster."""
        import pandas as pd

        return pd.DataFrame(
            [row["parameters"] | {k: v for k, v in row.items() if k != "parameters"} for row in self._rows]
        )

    @property
    def speedups(self) -> dict[str, float]:
        """For each of the op's own implementations, the geometric mean of its ratios."""
        ratios: dict[str, list[float]] = {}
        for row in self._rows:
            if not row["peer"]:
                ratios.setdefault(row["impl"], []).append(row["ratio"])
        return {name: statistics.geometric_mean(values) for name, values in ratios.items()}

    def regressions(self, old: "Bench", tolerance: float = 0.05) -> list[Change]:
        """Where an implementation is, with confidence, more than `tolerance` slower than in `old`."""
        if self.recorded or not self.timings:
            raise ValueError("nothing was timed in this run, so there is nothing to compare")
        for what, before, now in (("op", old.op, self.op), ("card", old.machine.card, self.machine.card)):
            if before != now:
                raise ValueError(f"the old results are for the {what} {before}, but these are for {now}")
        earlier = {(timing.impl, label(timing.case)): timing for timing in old.timings}
        own = {entrant.name for entrant in self.entrants if not entrant.is_peer}
        pairs = [
            (earlier[key], t) for t in self.timings if t.impl in own and (key := (t.impl, label(t.case))) in earlier
        ]
        timed, cases = {(t.impl, label(t.case)) for t in self.timings}, {label(t.case) for t in self.timings}
        for name, case in earlier.keys() - timed:
            if name in own and case in cases:
                raise ValueError(f"{name} was timed at {case} in the old results, but is now left out")
        if not pairs:
            raise ValueError(f"the old results for {self.op} share no implementation and case with these")
        changes = [
            Change(
                now.impl, now.case, self._us(before), self._us(now), unpaired_ratio(*map(self._samples, (before, now)))
            )
            for before, now in pairs
        ]
        return [change for change in changes if change.ratio.high < 1 / (1 + tolerance)]

    def plot(self, *, roofline: bool = False) -> Any:
        """A plotly figure of time against size, or of bandwidth against bytes moved."""
        return perform("plot", self, roofline)

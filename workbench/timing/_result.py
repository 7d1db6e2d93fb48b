"""The result of a benchmark: its samples, and the ratios and verdicts computed from them."""

import functools
import statistics
from dataclasses import dataclass, field
from typing import Any

from ..common import (
    DataFrame,
    Machine,
    Ratio,
    Savable,
    data_frame,
    dispatch,
    group_by,
    paired_ratio,
    unpaired_ratio,
    with_parameters,
)
from ..declaring import label
from ._floors import Floors

# Within this factor of the floor, tuning has nothing left to find.
_AT_FLOOR = 1.1


@dataclass(frozen=True)
class Candidate:
    """An implementation or peer in a benchmark.

    `source` is the hash of an implementation's code, or a peer's version. `colour` is its index among the op's
    implementations or among its peers, which keeps its colour the same in every plot.
    """

    name: str
    is_peer: bool
    source: str
    colour: int


@dataclass(frozen=True)
class Timing:
    """The samples of one candidate on one case.

    `cold` and `warm` hold microseconds per call, one sample per round. `fault` is set if a peer's result is wrong.
    """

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
    """A timing that differs between two benchmarks. `ratio` is the old time divided by the new."""

    impl: str
    case: dict[str, Any]
    old_us: float
    new_us: float
    ratio: Ratio


@dataclass(frozen=True, repr=False)
class Bench(Savable):
    """The result of `bench`: the timings of every candidate on every case.

    `entrants` lists the candidates. `cache` says which samples the ratios use. `recorded` is True for results that come
    from an earlier run on a GPU.
    """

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

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        peers = {candidate.name for candidate in self.entrants if candidate.is_peer}
        rows = []
        for timings in group_by(self.timings, lambda timing: label(timing.case)).values():
            assert self.floors is not None
            baseline = min((t for t in timings if t.impl in peers), key=self._us, default=timings[0])
            for timing in timings:
                us, floor = self._us(timing), self.floors.us(timing.nbytes, self.cache)
                ratio = paired_ratio(self._samples(baseline), self._samples(timing))
                rows.append({
                    "case": label(timing.case), "impl": timing.impl, "peer": timing.impl in peers,
                    "us": us, "gbps": timing.nbytes / us / 1000, "nbytes": timing.nbytes,
                    "floor_us": floor, "at_floor": us <= _AT_FLOOR * floor,
                    "baseline": baseline.impl, **ratio._columns(timing is baseline),
                    "cold_us": statistics.median(timing.cold), "warm_us": statistics.median(timing.warm),
                    "host_us": timing.host_us, "launches": timing.launches,
                    "config": label(timing.config), "fault": timing.fault, "parameters": timing.case,
                })  # fmt: skip
        return rows

    @property
    def frame(self) -> DataFrame:
        """A row for each implementation and case. `ratio` is to the case's fastest peer; above 1 is faster."""
        columns = [{k: v for k, v in row.items() if k != "parameters"} for row in self._rows]
        return data_frame(
            with_parameters(c, case=row["parameters"]) for c, row in zip(columns, self._rows, strict=True)
        )

    @property
    def speedups(self) -> dict[str, float]:
        """The geometric mean of the ratios of each of the op's own implementations."""
        own = group_by((row for row in self._rows if not row["peer"]), lambda row: row["impl"])
        return {name: statistics.geometric_mean(row["ratio"] for row in rows) for name, rows in own.items()}

    def regressions(self, old: "Bench", tolerance: float = 0.05) -> list[Change]:
        """List the timings that are more than `tolerance` slower than in `old`, with 95% confidence."""
        if self.recorded or not self.timings:
            raise ValueError("nothing was timed in this run, so there is nothing to compare")
        for what, before, now in (("op", old.op, self.op), ("GPU", old.machine.card, self.machine.card)):
            if before != now:
                raise ValueError(f"the old results are for the {what} {before}, but these are for {now}")
        earlier, current = ({(t.impl, label(t.case)): t for t in bench.timings} for bench in (old, self))
        own = {candidate.name for candidate in self.entrants if not candidate.is_peer}
        cases = {case for _, case in current}
        for name, case in earlier.keys() - current.keys():
            if name in own and case in cases:
                raise ValueError(f"{name} was timed at {case} in the old results, but is now left out")
        changes = [self._change(earlier[key], t) for key, t in current.items() if t.impl in own and key in earlier]
        if not changes:
            raise ValueError(f"the old results for {self.op} share no implementation and case with these")
        return [change for change in changes if change.ratio.high < 1 / (1 + tolerance)]

    def _change(self, old: Timing, new: Timing) -> Change:
        ratio = unpaired_ratio(self._samples(old), self._samples(new))
        return Change(new.impl, new.case, self._us(old), self._us(new), ratio)

    def plot(self, *, roofline: bool = False) -> Any:
        """Draw time against size as a plotly figure or, with `roofline`, bandwidth against bytes moved."""
        return dispatch("plot", self, roofline)

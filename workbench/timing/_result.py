"""The result of a benchmark: its samples, and the ratios and verdicts computed from them."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
from ._comparison import Change, Comparison, widened
from ._floors import Floors
from ._graph_timer import RESOLUTION

# Within this factor of the floor, tuning has nothing left to find.
_AT_FLOOR = 1.1
# The peak is cuBLAS's, and a kernel may beat that by a little.
_PEAK_MARGIN = 1.1
# On an H100, two captures of one chain were seen to differ by up to this many microseconds, in every round.
_CAPTURE_SPREAD = 0.5


def method_name(chain: bool, cache: str, producer: str) -> str:
    return f"{'in a chain' if chain else 'back to back'}, {'behind its producer' if chain and producer else cache}"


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

    `cold`, `warm` and `chain` hold microseconds per call, one sample per round. The first two time calls back to back,
    and `chain` is what a call adds between its producer and a consumer. `fault` is set if a peer's result is wrong.
    `flops` is the case's floating-point operations, and `arithmetic` names their peak in `Floors.tflops`.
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
    chain: list[float] = field(default_factory=list)
    flops: int = 0
    arithmetic: str = ""


@dataclass(frozen=True, repr=False)
class Bench(Savable):
    """The result of `bench`: the timings of every candidate on every case.

    `entrants` lists the candidates. If `chain` is true, the ratios use the times in a chain, and otherwise the cold or
    warm ones, as `cache` says. `producer` is the hash of the op's own producer, if it has one. `recorded` is True for
    results that come from an earlier run on a GPU.
    """

    op: str
    machine: Machine
    cache: str
    floors: Floors | None = None
    entrants: list[Candidate] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    recorded: bool = False
    chain: bool = False
    producer: str = ""

    @property
    def method(self) -> str:
        """How the times that count were taken, such as "in a chain, cold" or "back to back, warm"."""
        return method_name(self.chain, self.cache, self.producer)

    def _samples(self, timing: Timing) -> list[float]:
        return timing.chain if self.chain else timing.cold if self.cache == "cold" else timing.warm

    def _ratio(self, old: Timing, new: Timing, estimate: Callable[..., Ratio] = paired_ratio) -> Ratio:
        """A small difference in a chain counts only if the two differ back to back too, in either direction."""
        ratio, gap = estimate(self._samples(old), self._samples(new)), abs(self._us(old) - self._us(new))
        repeated = [statistics.median(getattr(timing, self.cache)) for timing in (old, new)]
        is_doubtful = self.chain and 2 * abs(repeated[0] - repeated[1]) < gap < _CAPTURE_SPREAD
        if is_doubtful or self._is_drowned(old) or self._is_drowned(new):
            return Ratio(ratio.value, min(ratio.low, 1), max(ratio.high, 1))
        return ratio

    def _is_drowned(self, timing: Timing) -> bool:
        """Whether the noise of the rest of the chain is as large as the time itself, and often took it to zero."""
        return (
            self.chain and timing.launches > 0 and sum(us <= RESOLUTION for us in timing.chain) > len(timing.chain) / 10
        )

    def _limits(self, timings: list[Timing]) -> tuple[float, float]:
        """A case's floor by its bytes and by its arithmetic. The second is 0 if a right candidate disproves it."""
        assert self.floors is not None
        first, is_cached = timings[0], self.cache == "warm" or bool(self.producer)
        memory = (
            self.floors._chain_us(first.nbytes, is_cached) if self.chain else self.floors.us(first.nbytes, self.cache)
        )
        compute = first.flops / self.floors.tflops[first.arithmetic] / 1e6 if first.flops else 0
        is_beaten = any(self._us(timing) * _PEAK_MARGIN < compute for timing in timings if not timing.fault)
        return memory, 0 if is_beaten else compute

    def _us(self, timing: Timing) -> float:
        return statistics.median(self._samples(timing))

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        peers = {candidate.name for candidate in self.entrants if candidate.is_peer}
        rows = []
        for timings in group_by(self.timings, lambda timing: label(timing.case)).values():
            memory_us, compute_us = self._limits(timings)
            baseline = min((t for t in timings if t.impl in peers), key=self._us, default=timings[0])
            for timing in timings:
                us, floor = self._us(timing), max(memory_us, compute_us)
                ratio = self._ratio(baseline, timing)
                is_noise = self._is_drowned(timing) or self._is_drowned(baseline)
                rows.append({
                    "case": label(timing.case), "impl": timing.impl, "peer": timing.impl in peers,
                    "us": us, "gbps": timing.nbytes / us / 1000, "nbytes": timing.nbytes,
                    "floor_us": floor, "at_floor": us <= _AT_FLOOR * floor and not is_noise,
                    "baseline": baseline.impl, **ratio._columns(timing is baseline),
                    "cold_us": statistics.median(timing.cold), "warm_us": statistics.median(timing.warm),
                    "host_us": timing.host_us, "launches": timing.launches,
                    "config": label(timing.config), "fault": timing.fault, "parameters": timing.case,
                    "chain_us": statistics.median(timing.chain) if timing.chain else math.nan,
                    "flops": timing.flops, "tflops": timing.flops / us / 1e6, "compute_floor_us": compute_us,
                    "too_noisy": is_noise,
                })  # fmt: skip
        return rows

    @property
    def _compared_rows(self) -> list[dict[str, Any]]:
        with_peer = {row["case"] for row in self._rows if row["peer"]}
        return [row for row in self._rows if row["case"] in with_peer or not with_peer]

    @property
    def frame(self) -> DataFrame:
        """A row for each implementation and case. `ratio` is to the case's fastest peer; above 1 is faster."""
        columns = [{k: v for k, v in row.items() if k != "parameters"} for row in self._rows]
        return data_frame(
            with_parameters(c, case=row["parameters"]) for c, row in zip(columns, self._rows, strict=True)
        )

    @property
    def speedups(self) -> dict[str, float]:
        """The geometric mean of the ratios of each of the op's own implementations.

        If a peer ran on some cases, the others do not count: their ratios are to the first implementation.
        """
        own = group_by((row for row in self._compared_rows if not row["peer"]), lambda row: row["impl"])
        return {name: statistics.geometric_mean(row["ratio"] for row in rows) for name, rows in own.items()}

    def regressions(self, old: "Bench", tolerance: float = 0.05) -> list[Change]:
        """List the timings that are more than `tolerance` slower than in `old`, with 95% confidence."""
        pairs, lost = self._pairs(old)
        for timing in lost:
            raise ValueError(f"{timing.impl} was timed at {label(timing.case)} in the old results, but is now left out")
        alike = self._timed_like(old)
        changes = [alike._change(*pair) for pair in self._own(pairs)]
        return [change for change in changes if change.ratio.high < 1 / (1 + tolerance)]

    def compare(self, old: "Bench") -> Comparison:
        """Compare the op's own implementations with their times in an earlier benchmark on the same GPU model.

        Separate runs differ by more than their samples show. So each interval is widened by as much as the case's
        peers, or without peers an empty kernel, changed between the runs.
        """
        pairs, lost = (replace(self, recorded=False) if getattr(old, "recorded", False) else self)._pairs(old)
        alike, changes = self._timed_like(old), []
        for before, after in self._own(pairs):
            change = alike._change(before, after)
            changes.append(replace(change, ratio=widened(change.ratio, alike._drift(old, pairs, after.case))))
        notes = ["These are two separate runs, so the intervals also allow for how much unchanged kernels differed."]
        notes += ["Both are recordings from a GPU, and nothing was timed here."] * self.recorded
        notes += [f"{t.impl} is now left out at {label(t.case)}." for t in lost]
        compared = [after for _, after in pairs]
        new = dict.fromkeys(t.impl for t in self.timings if t not in compared and not self._is_peer(t.impl))
        notes += [f"The old results lack {name} on some cases, which are not shown." for name in new]
        if alike.chain != self.chain:
            notes.append("The old results have no times in the same chain, so both sides are timed back to back.")
        if old.machine.versions != self.machine.versions:
            notes.append(f"The old results are from {old.machine}.")
        return Comparison(self.op, self.machine, alike.method, "before", "after", changes, notes)

    def _is_peer(self, name: str) -> bool:
        return any(candidate.name == name and candidate.is_peer for candidate in self.entrants)

    def _pairs(self, old: "Bench") -> tuple[list[tuple[Timing, Timing]], list[Timing]]:
        """The old and new timings that match, and the old ones of our own that this run tried but left out."""
        if not isinstance(old, Bench):
            raise TypeError(f"old is {type(old).__name__} but must be a benchmark, such as wb.load(path)[0]")
        if self.recorded or not self.timings:
            raise ValueError("nothing was timed in this run, so there is nothing to compare")
        for what, before, now in (("op", old.op, self.op), ("GPU", old.machine.card, self.machine.card)):
            if before != now:
                raise ValueError(f"the old results are for the {what} {before}, but these are for {now}")
        earlier, current = ({(t.impl, label(t.case)): t for t in bench.timings} for bench in (old, self))
        own = {candidate.name for candidate in self.entrants if not candidate.is_peer}
        cases = {case for _, case in current}
        lost = [t for key, t in earlier.items() if key not in current and t.impl in own and key[1] in cases]
        return [(earlier[key], timing) for key, timing in current.items() if key in earlier], lost

    def _own(self, pairs: list[tuple[Timing, Timing]]) -> list[tuple[Timing, Timing]]:
        if not (own := [pair for pair in pairs if not self._is_peer(pair[1].impl)]):
            raise ValueError(f"the old results for {self.op} share no implementation and case with these")
        return own

    def _drift(self, old: "Bench", pairs: list[tuple[Timing, Timing]], case: dict[str, Any]) -> float:
        """The ratio between the runs of kernels that did not change. torch.compile may choose others each time."""
        versions = {(c.name, c.source) for c in old.entrants} & {(c.name, c.source) for c in self.entrants if c.is_peer}
        same = {name for name, _ in versions} - {"torch.compile"}
        ratios = [self._us(a) / self._us(b) for a, b in pairs if b.impl in same and b.case == case]
        assert old.floors is not None
        assert self.floors is not None
        return statistics.median(ratios) if ratios else old.floors.launch_us / self.floors.launch_us

    def _timed_like(self, old: "Bench") -> "Bench":
        """This benchmark, judged by its back-to-back times unless `old` has times in the same chain."""
        has_chain = all(timing.chain for timing in old.timings)
        is_same_chain = has_chain and (old.cache, old.producer) == (self.cache, self.producer)
        return replace(self, chain=self.chain and is_same_chain)

    def _change(self, old: Timing, new: Timing) -> Change:
        return Change(new.impl, new.case, self._us(old), self._us(new), self._ratio(old, new, unpaired_ratio))

    def plot(self, *, roofline: bool = False) -> Any:
        """Draw time against size as a plotly figure.

        `roofline` draws TFLOP/s against operations per byte or, for an op without arithmetic, bandwidth against bytes.
        """
        return dispatch("plot", self, roofline)

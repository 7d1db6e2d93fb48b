"""The result of a benchmark: its samples, and the ratios and verdicts computed from them."""

import functools
import math
import statistics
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
from ._floors import Floors

# Within this factor of the floor, tuning has nothing left to find.
_AT_FLOOR = 1.1
# The peak is cuBLAS's, and a kernel may beat that by a little.
_PEAK_MARGIN = 1.1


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
                ratio = paired_ratio(self._samples(baseline), self._samples(timing))
                rows.append({
                    "case": label(timing.case), "impl": timing.impl, "peer": timing.impl in peers,
                    "us": us, "gbps": timing.nbytes / us / 1000, "nbytes": timing.nbytes,
                    "floor_us": floor, "at_floor": us <= _AT_FLOOR * floor,
                    "baseline": baseline.impl, **ratio._columns(timing is baseline),
                    "cold_us": statistics.median(timing.cold), "warm_us": statistics.median(timing.warm),
                    "host_us": timing.host_us, "launches": timing.launches,
                    "config": label(timing.config), "fault": timing.fault, "parameters": timing.case,
                    "chain_us": statistics.median(timing.chain) if timing.chain else math.nan,
                    "flops": timing.flops, "tflops": timing.flops / us / 1e6, "compute_floor_us": compute_us,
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
        alike = self._timed_like(old)
        changes = [alike._change(earlier[key], t) for key, t in current.items() if t.impl in own and key in earlier]
        if not changes:
            raise ValueError(f"the old results for {self.op} share no implementation and case with these")
        return [change for change in changes if change.ratio.high < 1 / (1 + tolerance)]

    def _timed_like(self, old: "Bench") -> "Bench":
        """This benchmark, judged by its back-to-back times unless `old` has times in the same chain."""
        has_chain = all(timing.chain for timing in old.timings)
        is_same_chain = has_chain and (old.cache, old.producer) == (self.cache, self.producer)
        return replace(self, chain=self.chain and is_same_chain)

    def _change(self, old: Timing, new: Timing) -> Change:
        ratio = unpaired_ratio(self._samples(old), self._samples(new))
        return Change(new.impl, new.case, self._us(old), self._us(new), ratio)

    def plot(self, *, roofline: bool = False) -> Any:
        """Draw time against size as a plotly figure.

        `roofline` draws TFLOP/s against operations per byte or, for an op without arithmetic, bandwidth against bytes.
        """
        return dispatch("plot", self, roofline)

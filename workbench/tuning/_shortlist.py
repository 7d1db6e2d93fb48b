"""Which configs of a case deserve to be timed again, going by their rough times.

A GPU's small-kernel times can shift by a fifth in the middle of a search. So one config, the anchor, is
timed again before each of the others, and every rough time is scaled to the moment when it was first timed.
"""

import statistics
from dataclasses import dataclass

from ..declaring import Config, label
from ._store import Record

Candidate = tuple[str, Config]

# Configs this close to their implementation's best are finalists.
_MARGIN = 1.03


def identity(name: str, config: Config) -> tuple[str, str]:
    return name, label(dict(sorted(config.items())))


@dataclass
class Runner:
    candidate: Candidate
    us: float
    is_incumbent: bool


class Field:
    """The configs that have a time so far. The first is the anchor."""

    def __init__(self) -> None:
        self.runners: list[Runner] = []

    def best_us(self, name: str) -> float:
        return min((runner.us for runner in self.runners if runner.candidate[0] == name), default=float("inf"))

    def finalists(self, most: int) -> list[Candidate]:
        """For each implementation, its incumbent and up to `most` of those closest to its best; and the anchor."""
        chosen = self.runners[:1]
        for name in dict.fromkeys(runner.candidate[0] for runner in self.runners):
            limit = _MARGIN * self.best_us(name)
            close = [runner for runner in self.runners if runner.candidate[0] == name and runner.us <= limit]
            chosen += sorted(close, key=lambda runner: runner.us)[:most]
        return [runner.candidate for runner in self.runners if runner.is_incumbent or runner in chosen]

    def remove(self, faults: list[Record]) -> None:
        faulty = {identity(fault["impl"], fault["config"]) for fault in faults}
        self.runners = [runner for runner in self.runners if identity(*runner.candidate) not in faulty]

    def correct(self, final: Record) -> float:
        """Replace the finalists' rough times by a final's. Returns that final's times over the rough scale."""
        times = {identity(row["impl"], row["config"]): statistics.median(row["samples"]) for row in final["finalists"]}
        drift = times[identity(*self.runners[0].candidate)] / self.runners[0].us
        for runner in self.runners:
            runner.us = times.get(identity(*runner.candidate), runner.us * drift) / drift
        return drift

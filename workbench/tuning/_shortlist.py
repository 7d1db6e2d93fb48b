"""Use a case's rough times to shortlist the configs that are worth measuring again.

A GPU's times for small kernels can shift by a fifth in the middle of a search. So one reference config is timed again
before each of the others, and every rough time is scaled to the moment when the reference was first timed.
"""

import statistics
from dataclasses import dataclass

from ..declaring import Config, label
from ._store import Record

Candidate = tuple[str, Config]  # an implementation's name and a config
ConfigKey = tuple[str, str]  # the same, in hashable form

# Configs within this factor of their implementation's best are shortlisted.
_MARGIN = 1.03


def config_key(name: str, config: Config) -> ConfigKey:
    return name, label(dict(sorted(config.items())))


def remeasured_samples(record: Record) -> dict[ConfigKey, list[float]]:
    return {config_key(row["impl"], row["config"]): row["samples"] for row in record["finalists"]}


@dataclass
class RoughTime:
    candidate: Candidate
    us: float
    is_incumbent: bool


class RoughTimes:
    """The configs that have a rough time so far. The first is the reference config."""

    def __init__(self) -> None:
        self.entries: list[RoughTime] = []

    def best_us(self, name: str) -> float:
        return min((entry.us for entry in self.entries if entry.candidate[0] == name), default=float("inf"))

    def shortlist(self, limit: int) -> list[Candidate]:
        """The reference config and, for each implementation, its incumbent and up to `limit` configs near its best."""
        chosen = self.entries[:1]
        for name in dict.fromkeys(entry.candidate[0] for entry in self.entries):
            max_us = _MARGIN * self.best_us(name)
            close = [entry for entry in self.entries if entry.candidate[0] == name and entry.us <= max_us]
            chosen += sorted(close, key=lambda entry: entry.us)[:limit]
        return [entry.candidate for entry in self.entries if entry.is_incumbent or entry in chosen]

    def remove(self, faults: list[Record]) -> None:
        faulty = {config_key(fault["impl"], fault["config"]) for fault in faults}
        self.entries = [entry for entry in self.entries if config_key(*entry.candidate) not in faulty]

    def correct(self, record: Record) -> float:
        """Replace rough times by a re-measurement's, and return the drift: how much slower the GPU has become."""
        times = {key: statistics.median(samples) for key, samples in remeasured_samples(record).items()}
        drift = times[config_key(*self.entries[0].candidate)] / self.entries[0].us
        for entry in self.entries:
            entry.us = times.get(config_key(*entry.candidate), entry.us * drift) / drift
        return drift

"""Run a sweep's jobs in sequence on this machine."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

from ._searcher import Searcher, SweepSettings
from ._store import Record

# The name of a Searcher method, and its arguments after `known` and `seconds`.
Job = tuple[str, tuple[Any, ...]]


def seconds_for_next_job(deadline: float, jobs_left: int, workers: int = 1) -> float:
    return max(0.0, deadline - time.monotonic()) * min(1, workers / jobs_left)


class LocalExecutor(contextlib.ExitStack):
    def __init__(self, settings: SweepSettings) -> None:
        super().__init__()
        self._searcher = self.enter_context(Searcher(settings))
        self.machine, self.small_cases = self._searcher.machine, self._searcher.small_cases

    def run(self, jobs: list[Job], known: dict[str, Record], deadline: float) -> Iterator[Record]:
        """A search measures its shortlist after its time is up. Each job pays for that, or the last would get none."""
        overruns = [0.0]
        for position, (method, args) in enumerate(jobs):
            share = seconds_for_next_job(deadline, len(jobs) - position)
            seconds, started = max(0.0, share - statistics.median_low(overruns)), time.monotonic()
            yield from getattr(self._searcher, method)(known, seconds, *args)
            overruns.append(max(0.0, time.monotonic() - started - seconds))

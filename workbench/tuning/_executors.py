"""Run a sweep's jobs in sequence on this machine."""

import contextlib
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
        for position, (method, args) in enumerate(jobs):
            seconds = seconds_for_next_job(deadline, len(jobs) - position)
            yield from getattr(self._searcher, method)(known, seconds, *args)

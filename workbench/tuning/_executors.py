"""Run a sweep's jobs: in sequence on this machine, or on a Ray cluster with one GPU per job."""

import collections
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from ..common import Machine
from ..declaring import small_cases
from ..isolation import dumps, loads
from ._searcher import Searcher, SweepSettings
from ._store import Record

# The name of a Searcher method, and its arguments after `known` and `seconds`.
Job = tuple[str, tuple[Any, ...]]

_MAX_ATTEMPTS = 3


def _seconds_for_next_job(deadline: float, jobs_left: int, workers: int = 1) -> float:
    return max(0.0, deadline - time.monotonic()) * min(1, workers / jobs_left)


class LocalExecutor(contextlib.ExitStack):
    def __init__(self, settings: SweepSettings) -> None:
        super().__init__()
        self._searcher = self.enter_context(Searcher(settings))
        self.machine, self.small_cases = self._searcher.machine, self._searcher.small_cases

    def run(self, jobs: list[Job], known: dict[str, Record], deadline: float) -> Iterator[Record]:
        for position, (method, args) in enumerate(jobs):
            seconds = _seconds_for_next_job(deadline, len(jobs) - position)
            yield from getattr(self._searcher, method)(known, seconds, *args)


def import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError:
        raise ModuleNotFoundError("a sweep on Ray needs the ray extra: pip install ray", name="ray") from None
    return ray


def _ray_task(pickled: bytes) -> Iterator[bytes]:
    settings, method, args = loads(pickled)
    with Searcher(settings) as searcher:
        yield dumps(searcher.machine)
        if method:
            for record in getattr(searcher, method)(*args):  # not `yield from`: Ray calls send()
                yield dumps(record)


class RayExecutor(contextlib.ExitStack):
    """Runs each job as a Ray task. Records stream back to this process, the only one that writes the store."""

    def __init__(self, settings: SweepSettings) -> None:
        super().__init__()
        ray = import_ray()
        if not ray.is_initialized():
            raise RuntimeError("a sweep on Ray needs a cluster: call ray.init(address=...) first")
        self._ray, self._settings = ray, settings
        self.small_cases = functools.partial(small_cases, settings.impls[0].op)
        resources = ray.cluster_resources()
        self._workers = max(1, int(resources.get("GPU") or resources.get("CPU", 1)))
        self._task = ray.remote(num_gpus=1 if resources.get("GPU") else 0, max_retries=0)(_ray_task)
        self.machine: Machine = loads(ray.get(next(self._task.remote(dumps((settings, None, ()))))))

    def run(self, jobs: list[Job], known: dict[str, Record], deadline: float) -> Iterator[Record]:
        ray = self._ray
        waiting = collections.deque((job, 1) for job in jobs)
        running: dict[Any, tuple[Job, int]] = {}
        try:
            while waiting or running:
                while waiting and len(running) < self._workers:
                    seconds = _seconds_for_next_job(deadline, len(waiting), self._workers)
                    (method, args), _ = entry = waiting.popleft()
                    running[self._task.remote(dumps((self._settings, method, (known, seconds, *args))))] = entry
                (stream,), _ = ray.wait(list(running))
                try:
                    item = loads(ray.get(next(stream)))
                except StopIteration:
                    del running[stream]
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError:  # the worker or its node died; `known` holds what it had done
                    job, attempt = running.pop(stream)
                    if attempt == _MAX_ATTEMPTS:
                        raise
                    waiting.append((job, attempt + 1))
                else:
                    if isinstance(item, Machine):
                        self._require_same_machine(item)
                    else:
                        yield item
        finally:
            for stream in running:
                ray.cancel(stream, force=True)

    def _require_same_machine(self, other: Machine) -> None:
        if (other.card, other.versions) != (self.machine.card, self.machine.versions):
            raise RuntimeError(f"one sweep needs one kind of worker, but the cluster has {self.machine} and {other}")


Executor = LocalExecutor | RayExecutor

"""Run a sweep's jobs on a Ray cluster, with one GPU for each job."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from ..common import Machine
from ..declaring import small_cases
from ..isolation import Settings, dumps, loads
from ._executors import Job, seconds_for_next_job
from ._searcher import Searcher, SweepSettings
from ._store import Record

_MAX_ATTEMPTS = 3


def import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError:
        raise ModuleNotFoundError("a sweep on Ray needs the ray extra: pip install ray", name="ray") from None
    return ray


class _Actor:
    """Runs one job at a time. Its records are fetched one by one, since Ray Client has no streaming generators."""

    def __init__(self) -> None:
        self._searcher: Searcher | None = None
        self._records: Iterator[Record] = iter(())

    def start(self, pickled: bytes) -> bytes:
        process_settings, settings, method, args = loads(pickled)
        process_settings.apply()
        if self._searcher is None:
            self._searcher = Searcher(settings)
        if method:
            self._records = getattr(self._searcher, method)(*args)
        return dumps(self._searcher.machine)

    def next_record(self) -> bytes:
        return dumps(next(self._records, None))


def _autoscaler_limits() -> dict[str, float]:
    """What the cluster may grow to. Ray has no public call for this, and its older releases have none at all."""
    from ray._private.state import state

    return getattr(state, "get_max_resources_from_cluster_config", dict)() or {}


def _workers(ray: Any, wanted: Literal[True, "gpu", "cpu"]) -> tuple[int, int]:
    """How many jobs to run at once, and how many GPUs each asks for."""
    now, limits = ray.cluster_resources(), ray.get(ray.remote(num_cpus=0)(_autoscaler_limits).remote())
    gpus = int(max(now.get("GPU", 0), limits.get("GPU", 0)))
    if wanted == "gpu" or (gpus and wanted != "cpu"):
        return max(1, gpus), 1
    if wanted is True:
        advice = 'Pass ray="gpu" to wait for one, or ray="cpu" if this is what you want.'
        warnings.warn(f"the Ray cluster has no GPU, so the sweep runs on its CPUs. {advice}", stacklevel=2)
    return max(1, int(now.get("CPU", 1))), 0


class RayExecutor(contextlib.ExitStack):
    """Runs each job in a Ray actor. Records come back to this process, the only one that writes the store."""

    def __init__(self, settings: SweepSettings) -> None:
        super().__init__()
        self._ray = ray = import_ray()
        if not ray.is_initialized():
            raise RuntimeError("a sweep on Ray needs a cluster: call ray.init(address=...) first")
        assert settings.on_ray
        # An actor sees only the GPU that Ray gave it.
        self._settings = Settings.current()._replace(gpu=0), settings
        self.small_cases = functools.partial(small_cases, settings.impls[0].op)
        self._workers, gpus = _workers(ray, settings.on_ray)
        self._actor_class = ray.remote(num_cpus=1, num_gpus=gpus)(_Actor)
        self._actors: list[Any] = []
        self.callback(self._release, self._actors)
        try:
            self._spare = [self._new_actor()]
            self.machine: Machine = self._result(self._spare[0].start.remote(dumps((*self._settings, None, ()))))
        except BaseException:
            self.close()
            raise

    def _new_actor(self) -> Any:
        self._actors.append(self._actor_class.remote())
        return self._actors[-1]

    def _release(self, actors: list[Any]) -> None:
        for actor in list(actors):
            self._ray.kill(actor)
            self._actors.remove(actor)

    def _result(self, call: Any) -> Any:
        try:
            return loads(self._ray.get(call))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def run(self, jobs: list[Job], known: dict[str, Record], deadline: float) -> Iterator[Record]:
        waiting = collections.deque((job, 1) for job in jobs)
        running: dict[Any, tuple[Any, Job, int]] = {}
        while waiting or running:
            while waiting and len(running) < self._workers:
                seconds = seconds_for_next_job(deadline, len(waiting), self._workers)
                (method, args), _ = entry = waiting.popleft()
                actor = self._spare.pop() if self._spare else self._new_actor()
                running[actor.start.remote(dumps((*self._settings, method, (known, seconds, *args))))] = actor, *entry
            # On a shared cluster, an idle actor may hold the GPU that one of the running jobs is waiting for.
            self._release([self._spare.pop() for _ in range(len(self._spare))])
            (call,), _ = self._ray.wait(list(running))
            actor, job, attempt = running.pop(call)
            try:
                item = self._result(call)
            except self._ray.exceptions.RayError:  # the actor or its node died; `known` holds what it had done
                if attempt == _MAX_ATTEMPTS:
                    raise
                waiting.append((job, attempt + 1))
                continue
            if item is None:
                self._spare.append(actor)
                continue
            running[actor.next_record.remote()] = actor, job, attempt
            if isinstance(item, Machine):
                self._require_same_machine(item)
            else:
                yield item

    def _require_same_machine(self, other: Machine) -> None:
        if (other.card, other.versions) != (self.machine.card, self.machine.versions):
            raise RuntimeError(f"one sweep needs one kind of worker, but the cluster has {self.machine} and {other}")

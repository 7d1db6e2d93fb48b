"""Compile many launches in parallel, into the disk caches that the real launches will read."""

import contextlib
import contextvars
import os
import queue
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from serving_kernels import runtime

from ..declaring import Config, Impl, Inputs
from ._worker import Worker, WorkerLost

# An implementation's name, its arguments as "meta" tensors, and a config.
Launch = tuple[str, Inputs, Config]

_MAX_WORKERS = 16
_MIN_LAUNCHES_PER_WORKER = 2


class _Compiler:
    def __init__(self, impls: Sequence[Impl], arch: str) -> None:
        self._functions = {impl.name: impl.function for impl in impls}
        self._arch = arch

    def compile(self, name: str, inputs: Inputs, config: Config) -> None:
        # Whatever fails here fails again in the real launch, which reports it.
        with contextlib.suppress(Exception), runtime.compile_only(self._arch):
            self._functions[name](**inputs, **config)


class CompilePool(contextlib.AbstractContextManager["CompilePool"]):
    def __init__(self, impls: Sequence[Impl], arch: str) -> None:
        self._compiler = _Compiler(impls, arch)
        self._workers: list[Worker] = []

    def compile(self, launches: Sequence[Launch], timeout: float, deadline: float = float("inf")) -> None:
        """Compile as many launches as possible before `deadline`, which is a `time.monotonic` value."""
        size = min(len(os.sched_getaffinity(0)), _MAX_WORKERS, len(launches) // _MIN_LAUNCHES_PER_WORKER)
        if size < 2:
            return
        self._workers += [Worker(self._compiler, compiles_only=True) for _ in range(size - len(self._workers))]
        waiting: queue.SimpleQueue[Launch] = queue.SimpleQueue()
        for launch in launches:
            waiting.put(launch)

        def drain(worker: Worker) -> None:
            with contextlib.suppress(queue.Empty):
                while time.monotonic() < deadline:
                    with contextlib.suppress(WorkerLost):
                        worker.call("compile", *waiting.get_nowait(), timeout=timeout)

        with ThreadPoolExecutor(size) as threads:
            try:
                for task in [threads.submit(contextvars.copy_context().run, drain, w) for w in self._workers[:size]]:
                    task.result()
            finally:
                deadline = 0  # after an interrupt, the threads stop at their next launch

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.discard()

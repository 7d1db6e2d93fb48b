"""Compile many launches in parallel, into the disk caches that the real launches will read."""

import collections
import contextlib
import contextvars
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton.errors import TritonError

from serving_kernels import runtime

from ..declaring import Config, Impl, Inputs
from ._pickling import loads
from ._worker import Worker, WorkerLost

# An implementation's name, its arguments as "meta" tensors, and a config.
Launch = tuple[str, Inputs, Config]

_MAX_WORKERS = 16
_MIN_LAUNCHES_PER_WORKER = 2


class _Compiler:
    def __init__(self, impls: Sequence[Impl], arch: str) -> None:
        self._functions = {impl.name: impl.function for impl in impls}
        self._arch = arch

    def launcher(self, name: str, inputs: Inputs, config: Config) -> bool:
        return self._reaches_compiler(lambda: self._functions[name](**inputs, **config))

    def kernel(self, pickled: bytes) -> bool:
        def launch() -> None:
            kernel, args, kwargs = loads(pickled)
            kernel[1,](*args, **kwargs)

        return self._reaches_compiler(launch)

    def _reaches_compiler(self, launch: Callable[[], object]) -> bool:
        """A kernel that does not compile fails again in the real launch, which reports it."""
        with contextlib.suppress(Exception), runtime.compile_only(self._arch):
            with contextlib.suppress(runtime.CompileError, TritonError):
                launch()
            return True
        return False


class CompilePool(contextlib.AbstractContextManager["CompilePool"]):
    def __init__(self, impls: Sequence[Impl], arch: str) -> None:
        self._compiler = _Compiler(impls, arch)
        self._workers: list[Worker] = []
        self._seen: set[bytes] = set()

    def compile(self, launches: Sequence[Launch], timeout: float, deadline: float) -> list[int]:
        """Compile until `deadline`, a `time.monotonic` value. Return the indices of the launchers that raised."""
        return sorted(index for index, ok in self._run("launcher", launches, timeout, deadline).items() if not ok)

    def compile_kernels(self, pickled: Iterable[bytes], timeout: float, deadline: float) -> None:
        """Likewise for single launches, each a Triton kernel with its positional and keyword arguments."""
        new = [each for each in dict.fromkeys(pickled) if each not in self._seen]
        self._seen.update(new[index] for index in self._run("kernel", [(each,) for each in new], timeout, deadline))

    def _run(self, method: str, calls: Sequence[tuple[Any, ...]], timeout: float, deadline: float) -> dict[int, bool]:
        """Return the results of the calls that were made, by index."""
        size = min(len(os.sched_getaffinity(0)), _MAX_WORKERS, len(calls) // _MIN_LAUNCHES_PER_WORKER)
        size = max(size, min(len(self._workers), len(calls)))  # those that are running cost nothing to use
        if size < 2:
            return {}
        self._workers += [Worker(self._compiler, compiles_only=True) for _ in range(size - len(self._workers))]
        waiting, results = collections.deque(range(len(calls))), {}

        def drain(worker: Worker) -> None:
            with contextlib.suppress(IndexError):
                while time.monotonic() < deadline:
                    index = waiting.popleft()
                    with contextlib.suppress(WorkerLost):
                        results[index] = worker.call(method, *calls[index], timeout=timeout)

        with ThreadPoolExecutor(size) as threads:
            try:
                for task in [threads.submit(contextvars.copy_context().run, drain, w) for w in self._workers[:size]]:
                    task.result()
            finally:
                deadline = 0  # after an interrupt, the threads stop at their next launch
        return results

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.discard()

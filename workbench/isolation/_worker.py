"""The parent process's side: start a worker, call it with a time limit, and replace it when it is lost."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from typing import Any

import torch

from ..common import says_out_of_memory
from ._gpu_lock import POLL_SECONDS, raise_if_cancelled
from ._pickling import dumps, loads
from ._serve import serve
from ._settings import Settings, current_gpu

_starting = threading.Lock()
# A kernel's bug cannot cause these signals. They come from a person, a job scheduler or the system's memory limit.
_OUTSIDE_SIGNALS = {signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_MAX_ATTEMPTS = 3


class WorkerLost(RuntimeError):
    """The worker process died or had to be killed. `cause` is "hang", "abort" or "GPU fault"."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


class WorkerKilled(WorkerLost):
    """The worker process was killed from outside, which says nothing about the kernel that it was running."""


def _process_state() -> tuple[dict[str, str], list[str], str, int]:
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return environment, list(sys.path), os.getcwd(), current_gpu()


class _Process:
    """A worker process. It starts quickly, being forked from a server that has imported torch but not started CUDA."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["workbench.isolation._preload"])
        self.state = _process_state()
        self._connection, child_end = context.Pipe()
        self._process = context.Process(target=serve, args=(child_end, self.state[0]), daemon=True)
        with _starting:
            # multiprocessing would run the user's script again in the child. The op is pickled by value instead.
            main = sys.modules["__main__"]
            # A notebook has no file and its __spec__ is None, unless %reset has deleted that.
            if getattr(main, "__file__", None) or getattr(main, "__spec__", True):
                sys.modules["__main__"] = types.ModuleType("__main__")
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main
        child_end.close()

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed

    def request(self, *message: Any, timeout: float | None = None) -> Any:
        request = dumps(message)
        try:
            kind, value = self._exchange(request, timeout)
        except BaseException:  # even after an interrupt, or the late reply would be taken for the next request's
            self.kill()
            raise
        if kind == "raised":
            raise value
        if kind == "context lost":
            self.kill()
            # A GPU that is too full to start on says nothing about the kernel.
            raise torch.OutOfMemoryError(value) if says_out_of_memory(value) else WorkerLost("GPU fault", value)
        return value

    def _exchange(self, request: bytes, timeout: float | None) -> tuple[str, Any]:
        try:
            raise_if_cancelled()
            self._connection.send_bytes(request)
            sent = time.monotonic()
            while not self._connection.poll(POLL_SECONDS):
                raise_if_cancelled()
                if timeout is not None and time.monotonic() - sent > timeout:
                    raise WorkerLost("hang", f"no answer within {timeout:g} s")
            return loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise (WorkerKilled if -code in _OUTSIDE_SIGNALS else WorkerLost)("abort", f"the worker {ending}") from None

    def kill(self) -> None:
        self._process.kill()
        self._process.join(30)
        self._connection.close()


# One healthy worker is kept between calls: starting CUDA and importing the peers takes seconds.
_idle: list[_Process] = []


def _take_idle() -> _Process | None:
    with contextlib.suppress(IndexError, WorkerLost):
        process = _idle.pop()
        if process.state == _process_state() and process.request("is_current"):
            return process
        process.kill()
    return None


def discard_idle_worker() -> None:
    while _idle:
        _idle.pop().kill()


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Holds a copy of `target` in another process. If that process is lost, the next call starts a new one.

    A call whose process is killed from outside is made again, so no method of `target` may depend on an earlier call.
    `compiles_only` is for a worker that never uses the GPU, and is not worth keeping between calls.
    """

    def __init__(self, target: Any, *, compiles_only: bool = False) -> None:
        settings = Settings.current()._replace(gpu=0) if compiles_only else Settings.current()
        self._pickled, self._reuse = dumps((settings, target)), not compiles_only
        self._process: _Process | None = None

    def _started(self) -> _Process:
        if self._process is None or not self._process.is_alive:
            self._process = (_take_idle() if self._reuse else None) or _Process()
            try:
                self._process.request("load", self._pickled)
            except BaseException:
                self.discard()
                raise
        return self._process

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        for _ in range(_MAX_ATTEMPTS - 1):
            with contextlib.suppress(WorkerKilled):
                return self._started().request("call", method, args, timeout=timeout)
        return self._started().request("call", method, args, timeout=timeout)

    def discard(self) -> None:
        """Kill the process, for example because a stray write may have corrupted it."""
        if self._process is not None and self._process.is_alive:
            self._process.kill()

    def __exit__(self, *_: object) -> None:
        process = self._process
        if self._reuse and not _idle and process is not None and process.is_alive:
            with contextlib.suppress(WorkerLost):
                process.request("release")
                _idle.append(process)
        else:
            self.discard()
        self._process = None


class _InProcess(contextlib.ExitStack):
    """Has the interface of a `Worker` but runs in this process, where breakpoints and print work."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return getattr(self._target, method)(*args)

    def discard(self) -> None:
        pass


AnyWorker = Worker | _InProcess


def make_worker(target: Any, isolate: bool) -> AnyWorker:
    return Worker(target) if isolate else _InProcess(target)

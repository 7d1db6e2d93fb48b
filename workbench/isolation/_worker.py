"""The parent's side: start a worker, call it with a time limit, and replace it when it is lost."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import types
from typing import Any, Self

from ._pickling import dumps
from ._serve import serve
from ._turns import POLL_SECONDS, raise_if_cancelled

_starting = threading.Lock()


class WorkerLost(RuntimeError):
    """`cause` is "hang", "abort" or "GPU fault"."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


def _surroundings() -> tuple[dict[str, str], list[str], str]:
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return environment, list(sys.path), os.getcwd()


class _Process:
    """Forked from a server that has imported torch but not started CUDA, so it starts at once."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["workbench.isolation._preload"])
        self.surroundings = _surroundings()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, self.surroundings[0]), daemon=True)
        with _starting:
            # multiprocessing would run the user's script again in the child. The op travels by value instead.
            main = sys.modules["__main__"]
            if getattr(main, "__file__", None) or getattr(main, "__spec__", None):  # a notebook has neither
                sys.modules["__main__"] = types.ModuleType("__main__")
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main
        theirs.close()

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed

    def request(self, *message: Any, timeout: float | None = None) -> Any:
        request = dumps(message)
        try:
            kind, value = self._exchange(request, timeout)
        except BaseException:  # an interrupt too: the reply would answer the next request
            self.kill()
            raise
        if kind == "raised":
            raise value
        if kind == "spoiled":
            self.kill()
            raise WorkerLost("GPU fault", value)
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
            return pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise WorkerLost("abort", f"the worker {ending}") from None

    def kill(self) -> None:
        self._process.kill()
        self._process.join(30)
        self._connection.close()


# One healthy worker is kept between calls: starting CUDA and importing the peers takes seconds.
_idle: list[_Process] = []


def _take_idle() -> _Process | None:
    with contextlib.suppress(IndexError, WorkerLost):
        process = _idle.pop()
        if process.surroundings == _surroundings() and process.request("is_current"):
            return process
        process.kill()
    return None


class Worker:
    """Holds a copy of `held` in another process. After a loss, the next call starts a fresh copy."""

    def __init__(self, held: Any, *, reuse: bool = True) -> None:
        self._pickled, self._reuse = dumps(held), reuse
        self._process: _Process | None = None

    def start(self) -> _Process:
        if self._process is None or not self._process.is_alive:
            self._process = (_take_idle() if self._reuse else None) or _Process()
            try:
                self._process.request("hold", self._pickled)
            except BaseException:
                self.discard()
                raise
        return self._process

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return self.start().request("call", method, args, timeout=timeout)

    def discard(self) -> None:
        """For a worker that may have been written over."""
        if self._process is not None and self._process.is_alive:
            self._process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        process = self._process
        if self._reuse and not _idle and process is not None and process.is_alive:
            with contextlib.suppress(WorkerLost):
                process.request("release")
                _idle.append(process)
        else:
            self.discard()
        self._process = None


class InProcess(contextlib.AbstractContextManager):
    """A `Worker` in name only, where breakpoints and print work."""

    def __init__(self, held: Any) -> None:
        self._held = held

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return getattr(self._held, method)(*args)

    def discard(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

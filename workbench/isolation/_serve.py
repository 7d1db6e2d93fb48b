"""The worker process's side: hold one object, and call its methods on request."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import triton

from serving_kernels import runtime
from serving_kernels.tooling import explain_unwritable_cache

from ._pickling import dumps, loads


def serve(connection: Connection, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles interrupts
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    host = _Host()
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send_bytes(_reply_to(host, connection.recv_bytes()))
    os._exit(0)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _Host:
    def __init__(self) -> None:
        self._started = time.time()
        self._target: Any = None

    def is_current(self) -> bool:
        """Whether the modules loaded here are still the ones on disk."""
        for module in list(sys.modules.values()):
            path = vars(module).get("__file__") if hasattr(module, "__dict__") else None
            with contextlib.suppress(OSError, TypeError):
                if path and os.stat(path).st_mtime > self._started and not _is_built_by_triton(Path(path)):
                    return False
        return True

    def load(self, pickled: bytes) -> None:
        runtime.reload_tables()
        settings, self._target = loads(pickled)
        settings.apply()

    def release(self) -> None:
        self._target = None
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self._target, method)(*args)


def _is_built_by_triton(module: Path) -> bool:
    """Triton builds and imports a launcher at a kernel's first launch. Such a file is new, but is never edited."""
    return module.suffix == ".so" and module.parent.parent == Path(triton.knobs.cache.dir)


def _reply_to(host: _Host, request: bytes) -> bytes:
    try:
        method, *args = loads(request)
        reply: tuple[str, Any] = "returned", getattr(host, method)(*args)
    except Exception as error:
        reply = "raised", _picklable(error)
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # an illegal access breaks the CUDA context permanently
            reply = "context lost", str(error).partition("\n")[0]
    return dumps(reply)


class _Raised:
    """Unpickles as the error, with attributes and notes that its own `__reduce__` may drop, as Triton's errors do."""

    def __init__(self, error: Exception, extras: dict[str, Any]) -> None:
        self._error, self._extras = error, extras

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_extras, (self._error, self._extras)


def _with_extras(error: Exception, extras: dict[str, Any]) -> Exception:
    vars(error).update(extras)
    return error


def _picklable(error: Exception) -> _Raised:
    explain_unwritable_cache(error)
    trace, notes = traceback.TracebackException.from_exception(error), list(getattr(error, "__notes__", []))
    # Pickling drops an error's cause, and for an error in a helper Triton gives the reason only in the cause.
    while type(error).__name__ == "CompilationError" and isinstance(error.__cause__, Exception):
        if not hasattr(error.__cause__, "src"):
            break
        error = error.__cause__
    try:
        error = loads(dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not getattr(error, "_hides_traceback", False):
        notes.append(f"In the worker process:\n{''.join(trace.format())}")
    extras: dict[str, Any] = {"__notes__": notes} if notes else {}
    with contextlib.suppress(Exception):  # a notebook finds the user's lines in it
        extras["_worker_traceback"] = loads(dumps(trace))
    return _Raised(error, extras)

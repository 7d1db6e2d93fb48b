"""The lock through which background jobs share the GPU with the notebook, and the means to cancel those jobs."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

POLL_SECONDS = 0.1

cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)

_waiting: collections.deque[int] = collections.deque()  # the first thread holds the lock
_changed = threading.Condition()


class Cancelled(BaseException):
    """The job was cancelled. Like KeyboardInterrupt, this must not be caught as a config's error."""


def raise_if_cancelled() -> None:
    if (event := cancellation.get()) is not None and event.is_set():
        raise Cancelled


@contextlib.contextmanager
def gpu_lock() -> Iterator[None]:
    """Hold the GPU, so that none of our work runs during a measurement. The lock is reentrant and FIFO."""
    with _changed:
        is_held = threading.get_ident() in _waiting
    if is_held:
        yield
        return
    try:
        _acquire()
        yield
    finally:
        _release()


def yield_gpu_lock() -> None:
    """Release the lock to the threads that are waiting for it, and then take it again."""
    with _changed:
        _release()
        _acquire()


def _acquire() -> None:
    with _changed:
        _waiting.append(threading.get_ident())
        while _waiting[0] != threading.get_ident():
            raise_if_cancelled()
            _changed.wait(POLL_SECONDS)


def _release() -> None:
    with _changed, contextlib.suppress(ValueError):
        _waiting.remove(threading.get_ident())
        _changed.notify_all()

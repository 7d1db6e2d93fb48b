"""Work in the background: it takes turns with the notebook on the GPU, and can be cancelled."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

POLL_SECONDS = 0.1

cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)

_waiting: collections.deque[int] = collections.deque()  # the first thread has the turn
_changed = threading.Condition()


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it must not be taken for a config's fault."""


def raise_if_cancelled() -> None:
    if (event := cancellation.get()) is not None and event.is_set():
        raise Cancelled


@contextlib.contextmanager
def gpu_turn() -> Iterator[None]:
    """First come, first served, so that nothing of ours runs beside a measurement."""
    with _changed:
        has_it = threading.get_ident() in _waiting
    if has_it:
        yield
        return
    try:
        _queue_up()
        yield
    finally:
        _leave()


def give_way() -> None:
    """Within a turn: let those who wait go first."""
    with _changed:
        _leave()
        _queue_up()


def _queue_up() -> None:
    with _changed:
        _waiting.append(threading.get_ident())
        while _waiting[0] != threading.get_ident():
            raise_if_cancelled()
            _changed.wait(POLL_SECONDS)


def _leave() -> None:
    with _changed, contextlib.suppress(ValueError):
        _waiting.remove(threading.get_ident())
        _changed.notify_all()

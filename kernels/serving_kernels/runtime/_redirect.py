"""Divert `kernel[grid](...)` for any `@triton.jit` kernel, in the calling thread alone."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from triton.runtime.jit import JITFunction

# Takes (kernel, grid, args, kwargs), and says whether it dealt with the launch.
Handler = Callable[[Any, Any, tuple, dict[str, Any]], bool]

_handlers: ContextVar[tuple[Handler, ...]] = ContextVar("handlers", default=())
_lock = threading.Lock()
_open_blocks = 0
_launch = JITFunction.run


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if not warmup and any(handle(kernel, grid, args, kwargs) for handle in _handlers.get()):
        return None
    return _launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)


def _count_block(change: int) -> None:
    global _open_blocks
    with _lock:
        _open_blocks += change
        JITFunction.run = _run if _open_blocks else _launch


@contextlib.contextmanager
def launches_to(handler: Handler) -> Iterator[None]:
    """The outermost block is asked first, so that it sees the launches of whatever it calls."""
    token = _handlers.set((*_handlers.get(), handler))
    _count_block(+1)
    try:
        yield
    finally:
        _count_block(-1)
        _handlers.reset(token)

"""Intercept `kernel[grid](...)` for any `@triton.jit` kernel, in the calling thread only."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ..files import explain_unwritable_cache
from . import _autotune
from ._interpreter import language_lock


class Diversion(NamedTuple):
    """An interceptor: if `applies(argument_values)` is true, `handle(kernel, grid, args, kwargs)` replaces the launch.

    `runs_on_gpu` says that `handle` still runs the kernel, so that `triton.autotune` can choose its config as usual.
    """

    applies: Callable[[list[Any]], bool]
    handle: Callable[[Any, Any, tuple, dict[str, Any]], None]
    runs_on_gpu: bool = False


_diversions: ContextVar[tuple[Diversion, ...]] = ContextVar("diversions", default=())
_lock = threading.Lock()
_open_blocks = 0
_original_run = JITFunction.run


def _diversion_for(args: tuple, kwargs: dict[str, Any]) -> Diversion | None:
    """The outermost `launches_to` block is tried first, so that it sees the launches of everything that it calls."""
    return next((each for each in _diversions.get() if each.applies([*args, *kwargs.values()])), None)


def launch_on_gpu(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with language_lock:  # it may compile, and another thread may be interpreting
        return _original_run(kernel, *args, **kwargs)


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup or (diversion := _diversion_for(args, kwargs)) is None:
        return launch_on_gpu(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if not callable(grid) and max(grid[1:], default=0) > 65535:
        raise ValueError(f"grid is {tuple(grid)}, but its second and third axes must be at most 65535 on a GPU")
    return diversion.handle(kernel, grid, args, kwargs)


def _run_autotuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    can_time = (diversion := _diversion_for(args, kwargs)) is None or diversion.runs_on_gpu
    if can_time and not _autotune.watchers.get():
        return _autotune.original_run(tuner, *args, **kwargs)
    return _autotune.run_autotuned(tuner, args, kwargs, can_time)


def _update_open_blocks(change: int) -> None:
    global _open_blocks
    with _lock:
        _open_blocks += change
        JITFunction.run = _run if _open_blocks else _original_run
        Autotuner.run = _run_autotuned if _open_blocks else _autotune.original_run


@contextlib.contextmanager
def launches_to(diversion: Diversion) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "TRITON_INTERPRET is set. It is not needed here, and it stops kernels from compiling: "
            "unset it and restart Python (in a notebook, restart the kernel)."
        )
    token = _diversions.set((*_diversions.get(), diversion))
    _update_open_blocks(+1)
    try:
        yield
    except OSError as error:
        explain_unwritable_cache(error)
        raise
    finally:
        _update_open_blocks(-1)
        _diversions.reset(token)


@contextlib.contextmanager
def autotuning(choose: _autotune.Chooser | None = None) -> Iterator[list[_autotune.Autotuned]]:
    """Yields a list that gets each launch of an autotuned kernel. The innermost block's `choose` is asked first."""
    log: list[_autotune.Autotuned] = []
    token = _autotune.watchers.set((*_autotune.watchers.get(), (choose, log)))
    _update_open_blocks(+1)
    try:
        yield log
    finally:
        _update_open_blocks(-1)
        _autotune.watchers.reset(token)

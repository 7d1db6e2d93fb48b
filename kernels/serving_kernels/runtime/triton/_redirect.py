"""Divert `kernel[grid](...)` for any `@triton.jit` kernel, in the calling thread alone."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ._interpreter import language_lock


class Diversion(NamedTuple):
    """`applies` takes a launch's argument values, and `handle` its kernel, grid, args and kwargs.

    `is_real` says that `handle` runs the kernel on a GPU, so that `triton.autotune` can choose its config as usual.
    """

    applies: Callable[[list[Any]], bool]
    handle: Callable[[Any, Any, tuple, dict[str, Any]], None]
    is_real: bool = False


_diversions: ContextVar[tuple[Diversion, ...]] = ContextVar("diversions", default=())
_lock = threading.Lock()
_open_blocks = 0
_launch, _autotune = JITFunction.run, Autotuner.run


def _diversion_for(args: tuple, kwargs: dict[str, Any]) -> Diversion | None:
    """The outermost block is asked first, so that it sees the launches of whatever it calls."""
    return next((each for each in _diversions.get() if each.applies([*args, *kwargs.values()])), None)


def launch_for_real(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with language_lock:  # it may compile, and another thread may be interpreting
        return _launch(kernel, *args, **kwargs)


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup or (diversion := _diversion_for(args, kwargs)) is None:
        return launch_for_real(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if not callable(grid) and max(grid[1:], default=0) > 65535:
        raise ValueError(f"grid is {tuple(grid)}, but a GPU's second and third axes stop at 65535")
    return diversion.handle(kernel, grid, args, kwargs)


def _run_autotuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    if (diversion := _diversion_for(args, kwargs)) is None or diversion.is_real:
        return _autotune(tuner, *args, **kwargs)
    config = tuner.configs[0]  # there is no GPU to choose by
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _count_block(change: int) -> None:
    global _open_blocks
    with _lock:
        _open_blocks += change
        JITFunction.run, Autotuner.run = (_run, _run_autotuned) if _open_blocks else (_launch, _autotune)


@contextlib.contextmanager
def launches_to(diversion: Diversion) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "TRITON_INTERPRET is set. It is not needed here, and it stops kernels from compiling: "
            "unset it and restart Python (in a notebook, restart the kernel)."
        )
    token = _diversions.set((*_diversions.get(), diversion))
    _count_block(+1)
    try:
        yield
    finally:
        _count_block(-1)
        _diversions.reset(token)

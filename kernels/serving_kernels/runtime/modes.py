"""Run launchers without a GPU: in Triton's interpreter, or by only compiling their kernels."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .target import Compiled, DryRun, capability, dry_run, parse_arch


@contextlib.contextmanager
def interpret(on_launch: Callable[[str, tuple[int, ...]], None] | None = None) -> Iterator[None]:
    """A context manager in which Triton kernels that are launched on CPU tensors run in Triton's interpreter.

    An access outside the kernel's tensors raises IndexError. Launches on GPU tensors are left alone.
    `on_launch` is called with each interpreted kernel's name and grid before the kernel runs.
    """
    from . import triton

    def applies(values: list[Any]) -> bool:
        return dry_run.get() is None and triton.is_on_cpu(values)

    def handle(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        programs = triton.Programs(kernel, grid, args, kwargs)
        if on_launch is not None:
            on_launch(programs.name, programs.grid)
        programs.run(programs.indices())

    with triton.launches_to(triton.Diversion(applies, handle)):
        yield


@contextlib.contextmanager
def compile_only(arch: str = "sm_90") -> Iterator[list[Compiled]]:
    """A context manager in which Triton and CUDA launches compile their kernels for `arch` and run nothing.

    It yields a list, to which each launch appends a `Compiled`. Tensors may be on any device, "meta" included.
    """
    from . import triton

    run = DryRun(parse_arch(arch))

    def handle(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        run.compiled.append(triton.compile_launch(kernel, args, kwargs, run.capability))

    token = dry_run.set(run)
    try:
        with triton.launches_to(triton.Diversion(lambda _: dry_run.get() is run, handle)):
            yield run.compiled
    finally:
        dry_run.reset(token)


def warm_up(step: Callable[[int], object], *, max_tokens: int = 16384, arch: str | None = None) -> list[Compiled]:
    """Fill the disk caches with every kernel that `step(tokens)` needs, from 1 to `max_tokens` tokens.

    Nothing runs, so `step` may use "meta" tensors; give them the strides and offsets of the real ones.
    `arch` defaults to this machine's GPU.
    """
    if max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens} but must be at least 1")
    if arch is None:
        if not torch.cuda.is_available():
            raise ValueError("arch is needed on a machine without a GPU, such as arch='sm_90'")
        arch = f"sm_{capability('cuda')}"
    with compile_only(arch) as compiled:
        # A tuned choice changes only where the token count passes a power of two.
        for power in range((max_tokens - 1).bit_length() + 1):
            step(min(2**power, max_tokens))
    return list(dict.fromkeys(compiled))

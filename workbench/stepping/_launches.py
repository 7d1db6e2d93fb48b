"""Run a launcher on the CPU up to the launch that is wanted, and trace one program of that."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.runtime import _redirect
from serving_kernels.runtime._bounds import OutOfBounds
from serving_kernels.runtime._interpreter import Programs

from ._recorder import Recorder
from ._result import Layout, Trace

# The interpreter takes milliseconds a program.
MOST_PROGRAMS_SEARCHED = 128
MOST_PROGRAMS_BEFORE = 2048


class _Done(BaseException):
    """What follows the launch would work on the results of a grid that has not all run."""


def trace_call(call: Callable[[], Any], launch: int | str, program: tuple[int, ...] | None, max_steps: int) -> Trace:
    """`call` must start from the same inputs each time, since it is made again to trace a faulty program."""
    seen: list[str] = []
    found: list[Trace | tuple[int, ...]] = []

    def handle(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        programs = Programs(kernel, grid, args, kwargs)
        if elsewhere := [name for name, tensor in programs.bounds.tensors.items() if not tensor.is_cpu]:
            raise ValueError(
                f"{programs.name} gets {elsewhere[0]} on a GPU, but a trace needs it on the CPU: "
                "pass it as an argument, or make it on the device of one"
            )
        seen.append(programs.name)
        if launch in (len(seen) - 1, programs.name):
            found.append(_traced(programs, program, max_steps))
            raise _Done
        if (size := math.prod(programs.grid)) > MOST_PROGRAMS_BEFORE:
            raise ValueError(
                f"{programs.name} must run first, but has {size:,} programs, and the limit is "
                f"{MOST_PROGRAMS_BEFORE:,}: choose a smaller case"
            )
        programs.run(programs.indices())

    try:
        with _redirect.launches_to(_redirect.Diversion(lambda _: True, handle)), torch.no_grad():
            call()
    except _Done:
        if isinstance(found[0], Trace):
            return dataclasses.replace(found[0], launches=tuple(seen))
        return trace_call(call, launch, found[0], max_steps)
    except runtime.NoGpuError as error:
        raise ValueError(f"only Triton kernels can be traced, and {error}; wb.assembly shows CUDA ones") from None
    if not seen:
        raise ValueError(
            "no Triton kernel was launched; on a CPU, a function of serving_kernels needs backend='triton'"
        )
    raise ValueError(
        f"launch is {launch!r} but the launches are: {', '.join(f'{i} ({n})' for i, n in enumerate(seen))}"
    )


def _traced(programs: Programs, program: tuple[int, ...] | None, max_steps: int) -> Trace | tuple[int, ...]:
    """A trace, or the program to trace instead."""
    index = program or (0, 0, 0)
    if not all(0 <= i < size for i, size in zip(index, programs.grid, strict=True)):
        raise ValueError(f"program is {index} but the grid of {programs.name} is {programs.grid}")
    recorder, fault, notes = Recorder(programs, max_steps), None, []
    earlier = (index[0] * programs.grid[1] + index[1]) * programs.grid[2] + index[2]
    if earlier < MOST_PROGRAMS_SEARCHED:
        for other in itertools.islice(programs.indices(), earlier):
            with contextlib.suppress(OutOfBounds):
                programs.run([other], _ignore)
    else:
        notes.append("The programs before it were not run.")
    try:
        recorder.record(index)
    except Exception as error:
        if not recorder.steps:
            raise
        place = f"program {index} of {programs.name} at line {recorder.steps[-1].line}"
        fault = str(error) if isinstance(error, OutOfBounds) else f"{type(error).__name__} in {place}: {error}"
    if program is None and not fault and not recorder.cut:
        if faulty := _first_fault(programs):
            return faulty
        size = math.prod(programs.grid)
        searched = (
            f"All {size}" if size <= MOST_PROGRAMS_SEARCHED else f"The first {MOST_PROGRAMS_SEARCHED} of {size:,}"
        )
        notes += [f"{searched} programs stay inside their tensors."] * (size > 1)
    tensors = {
        name: Layout(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in programs.bounds.tensors.items()
    }
    return Trace(
        programs.name, index, programs.grid, recorder.steps, recorder.sources, tensors,
        fault, recorder.cut, notes=tuple(notes),
    )  # fmt: skip


def _ignore(*access: Any) -> None:
    """Being watched at all is what holds each pointer to its own tensor."""


def _first_fault(programs: Programs) -> tuple[int, ...] | None:
    for index in itertools.islice(programs.indices(), 1, MOST_PROGRAMS_SEARCHED):
        try:
            programs.run([index], _ignore)
        except Exception:
            return index
    return None

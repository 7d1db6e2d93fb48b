"""Run a launcher on the CPU up to the launch that is wanted, and trace one program of that."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.tooling import Diversion, OutOfBounds, Programs, launches_to

from ._recorder import Recorder
from ._result import Layout, Trace

# The interpreter takes milliseconds a program.
MOST_PROGRAMS_SEARCHED = 128
MOST_STEPS_SEARCHED = 10_000
MOST_PROGRAMS_BEFORE = 2048


class _Done(BaseException):
    """What follows the launch would work on the results of a grid that has not all run."""


def trace_call(call: Callable[[], Any], launch: int | str, program: tuple[int, ...] | None, max_steps: int) -> Trace:
    seen: list[str] = []
    found: list[Trace] = []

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
        with launches_to(Diversion(lambda _: True, handle)), torch.no_grad():
            call()
    except _Done:
        return dataclasses.replace(found[0], launches=tuple(seen))
    except runtime.NoGpuError as error:
        raise ValueError(f"only Triton kernels can be traced, and {error}; wb.assembly shows CUDA ones") from None
    if not seen:
        raise ValueError(
            "no Triton kernel was launched; on a CPU, a function of serving_kernels needs backend='triton'"
        )
    raise ValueError(
        f"launch is {launch!r} but the launches are: {', '.join(f'{i} ({n})' for i, n in enumerate(seen))}"
    )


def _traced(programs: Programs, wanted: tuple[int, ...] | None, max_steps: int) -> Trace:
    """Programs run in order, since one may depend on what an earlier one wrote. Each is held to `max_steps`."""
    size, index = math.prod(programs.grid), wanted or (0, 0, 0)
    if not size:
        raise ValueError(f"the grid of {programs.name} is {programs.grid}, so no program runs")
    if not all(i < length for i, length in zip(index, programs.grid, strict=True)):
        raise ValueError(f"program is {index} but the grid of {programs.name} is {programs.grid}")
    return _after_its_forerunners(programs, wanted, max_steps) if wanted else _first_to_fail(programs, max_steps)


def _first_to_fail(programs: Programs, max_steps: int) -> Trace:
    traces = _in_order(programs, programs.indices(), max_steps)
    first, ended = next(traces), 0
    for trace in itertools.chain([first], traces):
        if trace.fault or trace.cut:
            return trace
        ended += 1
    size = math.prod(programs.grid)
    searched = f"all {size}" if ended == size else f"the first {ended} of {size:,}"
    return dataclasses.replace(first, notes=(f"No fault in {searched} programs.",) * (size > 1))


def _after_its_forerunners(programs: Programs, wanted: tuple[int, ...], max_steps: int) -> Trace:
    notes: list[str] = []
    ran = 0
    for trace in _in_order(programs, itertools.takewhile(wanted.__ne__, programs.indices()), max_steps):
        ran += 1
        if (trace.fault or trace.cut) and not notes:
            notes.append(f"The earlier program {trace.program} did not run to its end.")
    if skipped := (wanted[0] * programs.grid[1] + wanted[1]) * programs.grid[2] + wanted[2] - ran:
        notes.append(f"Of the earlier programs, {skipped:,} were not run.")
    return dataclasses.replace(_one(programs, wanted, max_steps), notes=tuple(notes))


def _in_order(programs: Programs, indices: Iterable[tuple[int, ...]], max_steps: int) -> Iterator[Trace]:
    steps = 0
    for index in itertools.islice(indices, MOST_PROGRAMS_SEARCHED):
        yield (trace := _one(programs, index, max_steps))
        if (steps := steps + len(trace.steps)) > MOST_STEPS_SEARCHED:
            return


def _one(programs: Programs, index: tuple[int, ...], max_steps: int) -> Trace:
    recorder, fault = Recorder(programs, max_steps), None
    try:
        recorder.record(index)
    except Exception as error:
        if not recorder.has_failed:  # not the kernel's doing
            raise
        place = f"program {index} of {programs.name} at line {recorder.steps[-1].line}"
        fault = str(error) if isinstance(error, OutOfBounds) else f"{type(error).__name__} in {place}: {error}"
    tensors = {
        name: Layout(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in programs.bounds.tensors.items()
    }
    return Trace(programs.name, index, programs.grid, recorder.steps, recorder.sources, tensors, fault, recorder.cut)

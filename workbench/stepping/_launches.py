"""Run a launcher on the CPU up to the requested launch, and trace one program of that launch."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.tooling import Diversion, NotInterpretable, OutOfBounds, Programs, launches_to

from ._recorder import Recorder
from ._result import Layout, Trace

# The interpreter takes milliseconds per program.
MAX_PROGRAMS_SEARCHED = 128
MAX_STEPS_SEARCHED = 10_000
MAX_PROGRAMS_BEFORE = 2048


class _LaunchTraced(BaseException):
    """Stops the launcher, which would otherwise go on to use the results of a grid that was only partly run."""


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
            found.append(_trace_launch(programs, program, max_steps))
            raise _LaunchTraced
        if (size := math.prod(programs.grid)) > MAX_PROGRAMS_BEFORE:
            raise ValueError(
                f"{programs.name} must run first, but has {size:,} programs, and the limit is "
                f"{MAX_PROGRAMS_BEFORE:,}: choose a smaller case"
            )
        programs.run(programs.indices())

    try:
        with launches_to(Diversion(lambda _: True, handle)), torch.no_grad():
            call()
    except _LaunchTraced:
        return dataclasses.replace(found[0], launches=tuple(seen))
    except runtime.NoGpuError as error:
        raise ValueError(f"only Triton kernels can be traced, and {error}; wb.assembly shows CUDA ones") from None
    if not seen:
        raise ValueError("no Triton kernel was launched; on a CPU, serving_kernels functions need backend='triton'")
    launches = ", ".join(f"{index} ({name})" for index, name in enumerate(seen))
    raise ValueError(f"launch is {launch!r} but the launches are: {launches}")


def _trace_launch(programs: Programs, wanted: tuple[int, ...] | None, max_steps: int) -> Trace:
    """Run the programs in order, since one may read what an earlier one wrote. Each is limited to `max_steps`."""
    size, index = math.prod(programs.grid), wanted or (0, 0, 0)
    if not size:
        raise ValueError(f"the grid of {programs.name} is {programs.grid}, so no program runs")
    if not all(-length <= i < length for i, length in zip(index, programs.grid, strict=True)):
        raise ValueError(f"program is {index} but the grid of {programs.name} is {programs.grid}")
    wanted = wanted and tuple(i % length for i, length in zip(index, programs.grid, strict=True))
    return _trace_after_earlier(programs, wanted, max_steps) if wanted else _trace_first_failure(programs, max_steps)


def _trace_first_failure(programs: Programs, max_steps: int) -> Trace:
    """If not all programs can be tried, the last ones are tried too, since that is where a ragged edge is."""
    size, first, counts = math.prod(programs.grid), None, [0, 0]
    backward = itertools.product(*(range(length - 1, -1, -1) for length in programs.grid))
    for end, indices in enumerate((programs.indices(), backward)):
        for trace in _trace_each(programs, itertools.islice(indices, size - counts[0]), max_steps):
            if trace.fault or trace.cut:
                skipped = f"Only the first {counts[0]} programs, and those after this one, ran before it."
                return dataclasses.replace(trace, notes=(skipped,) * end)
            first, counts[end] = first or trace, counts[end] + 1
    assert first is not None
    searched = f"all {size}" if sum(counts) == size else f"the first {counts[0]} and the last {counts[1]} of {size:,}"
    return dataclasses.replace(first, notes=(f"No fault in {searched} programs.",) * (size > 1))


def _trace_after_earlier(programs: Programs, wanted: tuple[int, ...], max_steps: int) -> Trace:
    notes: list[str] = []
    ran = 0
    for trace in _trace_each(programs, itertools.takewhile(wanted.__ne__, programs.indices()), max_steps):
        ran += 1
        if (trace.fault or trace.cut) and not notes:
            notes.append(f"The earlier program {trace.program} did not run to its end.")
    if skipped := (wanted[0] * programs.grid[1] + wanted[1]) * programs.grid[2] + wanted[2] - ran:
        notes.append(f"Of the earlier programs, {skipped:,} were not run.")
    return dataclasses.replace(_trace_one(programs, wanted, max_steps), notes=tuple(notes))


def _trace_each(programs: Programs, indices: Iterable[tuple[int, ...]], max_steps: int) -> Iterator[Trace]:
    steps = 0
    for index in itertools.islice(indices, MAX_PROGRAMS_SEARCHED):
        yield (trace := _trace_one(programs, index, max_steps))
        if (steps := steps + len(trace.steps)) > MAX_STEPS_SEARCHED:
            return


def _trace_one(programs: Programs, index: tuple[int, ...], max_steps: int) -> Trace:
    recorder, fault = Recorder(programs, max_steps), None
    try:
        recorder.record(index)
    except Exception as error:
        if not recorder.has_failed:  # the error did not come from the kernel
            raise
        place = f"program {index} of {programs.name} at line {recorder.steps[-1].line}"
        fault = (
            str(error)
            if isinstance(error, (OutOfBounds, NotInterpretable))
            else f"{type(error).__name__} in {place}: {error}"
        )
    tensors = {
        name: Layout(tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in programs.bounds.tensors.items()
    }
    return Trace(programs.name, index, programs.grid, recorder.steps, recorder.sources, tensors, fault, recorder.cut)

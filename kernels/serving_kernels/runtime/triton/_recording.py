"""Record a Triton launch on a GPU, so that its compiled kernel can be started directly the next time."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton

from ..target import Launch, Start
from ..torch_private import current_device_index, current_stream_handle
from . import _redirect
from ._interpreter import arguments_of, named_tensors


def recording_launches(launches: list[Launch], device: torch.device) -> contextlib.AbstractContextManager[None]:
    def handle(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        compiled = _redirect.launch_on_gpu(kernel, *args, grid=grid, warmup=False, **kwargs)
        arguments = arguments_of(kernel, args, kwargs)
        values, grid = tuple(arguments.values()), grid(arguments) if callable(grid) else grid
        tensors = dict(named_tensors(enumerate(values)))
        is_repeatable = not any(str(name).endswith(".base") for name in tensors)  # a descriptor holds its own address
        prepare = functools.partial(_start, compiled[(*grid, 1, 1)[:3]], values, device)
        launches.append(Launch(list(tensors.values()), prepare, is_repeatable and bool(tensors)))

    if triton.knobs.runtime.interpret:  # nothing is compiled then
        return contextlib.nullcontext()
    return _redirect.launches_to(_redirect.Diversion(lambda _: True, handle, runs_on_gpu=True))


def _start(run: Callable[..., None], values: tuple, device: torch.device, indices: list[int]) -> Start:
    fill, index = _address_filler(values, iter(indices)), device.index
    assert fill is not None

    def start(addresses: list[int]) -> None:
        if current_device_index() == index:
            return run(*fill(addresses), stream=current_stream_handle(index))
        with torch.cuda.device(index):
            return start(addresses)

    return start


def _address_filler(value: Any, indices: Iterator[int]) -> Callable[[list[int]], Any] | None:
    """Return a function that rebuilds `value` with addresses for its tensors (not keeping them alive), if any."""
    if isinstance(value, torch.Tensor):
        return operator.itemgetter(next(indices))
    if not isinstance(value, tuple):
        return None
    fillers = {position: fill for position, item in enumerate(value) if (fill := _address_filler(item, indices))}
    constants = [None if position in fillers else item for position, item in enumerate(value)]

    def filled(addresses: list[int]) -> tuple:
        items = constants.copy()
        for position, fill in fillers.items():
            items[position] = fill(addresses)
        return tuple(items)

    return filled if fillers else None

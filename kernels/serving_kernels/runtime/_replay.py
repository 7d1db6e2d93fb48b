"""Repeat an op's launches without repeating the Python that chose them.

Checks, table look-up and launcher take several times as long as a launch, and all they look at is the plain
arguments and the tensors' shapes, strides, types and alignment. So the first call with a given set of those notes
its allocations and launches, and later ones make the same with their own tensors.

That asks one thing of an op: a call that launches kernels must do nothing else to tensors but allocate them
and take views that start where they do.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch

from ._spans import span
from ._target import dry_run

Function = TypeVar("Function", bound=Callable[..., Any])
# Launches again. It is given the addresses of all the tensors of a call.
Start = Callable[[list[int]], None]


class Launch(NamedTuple):
    """`prepare` is told where each of `tensors` will be found among those of a call."""

    tensors: Sequence[torch.Tensor]
    prepare: Callable[[list[int]], Start]


recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)
# None where a call cannot be repeated, such as one that takes the reference.
plans: dict[tuple[Any, ...], "_Plan | None"] = {}

_MOST_PLANS = 4096
# The most that any launcher asks of an address.
_ALIGNMENT = 32
_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_PLAIN = frozenset([bool, int, float, str])


def replayable(*, writes: str | None = None) -> Callable[[Function], Function]:
    """For a function that takes its arguments by position. `writes` names the one whose overlaps it checks."""

    def decorate(function: Function) -> Function:
        written = None if writes is None else list(inspect.signature(function).parameters).index(writes)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if dry_run.get() is not None or (described := _describe(function, args)) is None:
                return function(*args)
            key, tensors, addresses = described
            if (plan := plans.get(key)) is not None:
                return plan.run(tensors, addresses) if plan.suits(tensors, addresses) else function(*args)
            if key in plans:
                return function(*args)
            result, launches = _recorded(function, args)
            outputs = None if written is None else _describe(function, [args[written]])
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[key] = _plan(tensors, outputs[2] if outputs else [], launches, result)
            return result

        return cast(Function, call)

    return decorate


def _describe(function: Any, args: Iterable[Any]) -> tuple[tuple[Any, ...], list[torch.Tensor], list[int]] | None:
    """A key, the tensors and their addresses; or None if an argument is of a kind that a key cannot stand for."""
    key, tensors, addresses, values = [function], [], [], list(args)
    for value in values:
        if value is None:
            key.append(None)
        elif (kind := type(value)) in _PLAIN:
            key += kind, value or repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
        elif kind in _TENSORS:
            try:
                address, strides = value.data_ptr(), value.stride()
            except RuntimeError:  # it has no storage, as under vmap
                return None
            tensors.append(value)
            addresses.append(address)
            key += value.shape, strides, value.dtype, value.device, address % _ALIGNMENT, addresses.index(address)
        elif hasattr(kind, "__dataclass_fields__"):
            key.append(kind)
            values += vars(value).values()
        elif isinstance(value, tuple) and value and type(value[0]) in _TENSORS:
            key += kind, len(value)
            values += value
        else:
            return None
    return tuple(key), tensors, addresses


def _recorded(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, list[Launch]]:
    launches: list[Launch] = []
    token = recording.set(launches)
    try:
        return function(*args), launches
    finally:
        recording.reset(token)


class _Plan(NamedTuple):
    """Tensors are known by their places: first the call's own, then the `allocations`."""

    written: list[int]
    overlaps: list[tuple[int, int, int, int]]  # two places, and the open range of distances at which they may overlap
    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    starts: list[Start]
    result_type: Any
    result: list[int]

    def suits(self, tensors: list[torch.Tensor], addresses: list[int]) -> bool:
        for place in self.written:
            if tensors[place].requires_grad:
                return False
        for place, other, low, high in self.overlaps:  # noqa: SIM110, since a generator takes twice as long
            if low < addresses[place] - addresses[other] < high:
                return False
        return True

    def run(self, tensors: list[torch.Tensor], addresses: list[int]) -> Any:
        for shape, dtype in self.allocations:
            tensors.append(tensor := tensors[0].new_empty(shape, dtype=dtype))
            addresses.append(tensor.data_ptr())
        for start in self.starts:
            start(addresses)
        if self.result_type is not None:
            return self.result_type._make([tensors[place] for place in self.result])
        return tensors[self.result[0]] if self.result else None


def _plan(given: list[torch.Tensor], written_at: list[int], launches: list[Launch], result: Any) -> _Plan | None:
    used = [tensor for launch in launches for tensor in launch.tensors]
    if not launches or not all(tensor.numel() for tensor in [*given, *used]):  # an empty tensor has no address
        return None
    addresses = [tensor.data_ptr() for tensor in given]
    fresh = list({tensor.data_ptr(): tensor for tensor in used if tensor.data_ptr() not in addresses}.values())
    if any(tensor._base is not None or tensor.storage_offset() or not tensor.is_contiguous() for tensor in fresh):
        return None
    tensors = [*given, *fresh]
    addresses += [tensor.data_ptr() for tensor in fresh]
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    returned = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    if any(id(tensor) not in places for tensor in returned):
        return None

    spans = [span(tensor.shape, tensor.stride()) * tensor.itemsize for tensor in given]
    written = [place for place in range(len(given)) if addresses[place] in written_at]
    return _Plan(
        written,
        [(w, o, -spans[w], spans[o]) for w in written for o in range(len(given)) if addresses[w] != addresses[o]],
        [(tuple(tensor.shape), tensor.dtype) for tensor in fresh],
        [launch.prepare([addresses.index(tensor.data_ptr()) for tensor in launch.tensors]) for launch in launches],
        type(result) if isinstance(result, tuple) else None,
        [places[id(tensor)] for tensor in returned],
    )

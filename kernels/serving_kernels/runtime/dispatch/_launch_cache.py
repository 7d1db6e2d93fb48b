"""The launch cache: repeat an op's launches without the Python that chose them.

The checks, the table look-up and the launcher take several times as long as a launch. All that they look at is the
call signature: the plain arguments, and the tensors' shapes, strides, dtypes and alignment. So the second call with a
signature records its allocations and launches as a plan, and later calls run that plan on their own tensors.

A plan holds nothing else. A call that also runs a torch op, or that launches on a tensor which is neither an argument
nor its own allocation, gets no plan and always runs in full.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..sizes import byte_span
from ..target import Launch, Start, dry_run, recording
from ..torch_private import LightDispatchMode, dispatch_mode_count, increment_versions, is_tracing
from ._call_signature import describe, layout_test

Tensors = tuple[torch.Tensor, ...]
# Takes a call's positional and keyword arguments.
Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]

plans: collections.OrderedDict[tuple[Any, ...], tuple["_Layout", ...]] = collections.OrderedDict()

_MOST_PLANS = 4096
_MOST_LAYOUTS = 16  # for one key
_ALLOCATING = {f"aten::{name}" for name in ("empty.memory_format", "empty_like", "empty_strided", "new_empty")}


@dataclasses.dataclass(slots=True)
class _Layout:
    """Making a plan takes as long as the call itself, so it waits until a layout comes a second time."""

    fits: Callable[..., bool]
    seen_once: bool = True
    plan: "_Plan | None" = None  # and it stays None for a call that cannot be repeated, such as the reference's


@dataclasses.dataclass(eq=False)
class _Positions:
    """Where arguments are among a call's values. There is one for each op and each way of naming its arguments."""

    containers: tuple[int, ...]
    written: int | None


class LaunchCache:
    """`function` has the parameters `names`, and overwrites the one that `writes` names.

    `containers` names those that are a tuple or a dataclass of tensors and plain values.
    """

    def __init__(self, function: Call, names: Sequence[str], containers: Collection[str], writes: str | None) -> None:
        @functools.lru_cache(maxsize=256)
        def positions(positional: int, *keywords: str) -> _Positions:
            given = [*names[:positional], *keywords]
            nested = tuple(position for position, name in enumerate(given) if name in containers)
            return _Positions(nested, given.index(writes) if writes in given else None)

        self._function, self._positions = function, positions

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], traced: Call | None = None) -> Any:
        """`traced` takes the call instead if a tracer is at work."""
        values, positions = (*args, *kwargs.values()), self._positions(len(args), *kwargs)
        # A dispatch mode may be a tracer, or the recorder of an outer op. The layout test fails under other tracers.
        bypass = dry_run.get() is not None or dispatch_mode_count()
        described = None if bypass else describe(values, positions.containers)
        layout = None
        if described is not None:
            key, tensors, addresses = (positions, described[0]), described[1], described[2]
            for layout in plans.get(key, ()):
                if layout.fits(*tensors):
                    if (plan := layout.plan) is not None and plan.is_apart(addresses):
                        return plan.run(tensors, addresses)
                    break
            else:
                layout = None
        if traced is not None and is_tracing(values):
            return traced(args, kwargs)
        if described is not None and tensors:
            if layout is None:
                _remember(key, tensors)
            elif layout.seen_once:
                with _Recorder() as recorder:
                    result = self._function(args, kwargs)
                layout.plan, layout.seen_once = _plan(tensors, _written(values, positions), recorder, result), False
                return result
        return self._function(args, kwargs)


def _remember(key: tuple[Any, ...], tensors: Tensors) -> None:
    plans[key] = (_Layout(layout_test(tensors)), *plans.get(key, ()))[:_MOST_LAYOUTS]
    if len(plans) > _MOST_PLANS:
        with contextlib.suppress(KeyError):  # another thread has emptied it
            plans.popitem(last=False)


def _written(values: tuple[Any, ...], positions: _Positions) -> list[int]:
    """The addresses of the tensors that the call overwrites."""
    written = None if positions.written is None else values[positions.written]
    return [t.data_ptr() for t in (written if isinstance(written, tuple) else [written]) if t is not None]


class _Recorder(LightDispatchMode):
    """Collects a call's launches and allocations, and notices any other work that it does."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.allocated: list[torch.Tensor] = []
        self.ran_torch_op = False

    def __enter__(self) -> "_Recorder":
        self._token = recording.set(self.launches)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        recording.reset(self._token)
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.name() in _ALLOCATING:
            self.allocated.append(result)
        elif not func.is_view:
            self.ran_torch_op = True
        return result


class _Plan(NamedTuple):
    """Tensors are known by their places: first the call's own, then the `allocations`."""

    written: list[int]
    overlaps: list[tuple[int, int, int, int]]  # two places, and the open range of distances at which they may overlap
    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    starts: list[Start]
    result_type: Any
    result: list[int]

    def is_apart(self, addresses: list[int]) -> bool:
        for place, other, low, high in self.overlaps:  # noqa: SIM110, since a generator is slower
            if low < addresses[place] - addresses[other] < high:
                return False
        return True

    def run(self, tensors: Tensors, addresses: list[int]) -> Any:
        if self.written:
            increment_versions([*map(tensors.__getitem__, self.written)])
        for shape, dtype in self.allocations:
            tensors += (tensors[0].new_empty(*shape, dtype=dtype),)
            addresses.append(tensors[-1].data_ptr())
        for start in self.starts:
            start(addresses)
        if self.result_type is not None:
            return tuple.__new__(self.result_type, map(tensors.__getitem__, self.result))
        return tensors[self.result[0]] if self.result else None


def _view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _plan(given: Tensors, written_at: list[int], recorder: _Recorder, result: Any) -> _Plan | None:
    launches, fresh = recorder.launches, recorder.allocated
    tensors = [*given, *fresh]
    if recorder.ran_torch_op or not launches or not all(t.numel() for t in tensors):  # an empty tensor has no address
        return None
    if not all(tensor.is_contiguous() and tensor.dim() and tensor.device == given[0].device for tensor in fresh):
        return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    if any(tensor.data_ptr() not in addresses for launch in launches for tensor in launch.tensors):
        return None
    # Not by identity: a factory such as torch.empty returns another object than the recorder saw.
    places = {_view_of(tensor): place for place, tensor in enumerate(tensors)}
    returned = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    if not all(isinstance(tensor, torch.Tensor) and _view_of(tensor) in places for tensor in returned):
        return None
    # Of two arguments that are the same view, the result is the one that the call returned.
    places |= {_view_of(tensor): place for place, tensor in enumerate(given) if any(tensor is t for t in returned)}

    spans = [byte_span(tensor) for tensor in given]
    written = [place for place in range(len(given)) if addresses[place] in written_at]
    pairs = {(min(place, other), max(place, other)) for place in written for other in range(len(given))}
    return _Plan(
        written,
        [(a, b, -spans[a], spans[b]) for a, b in pairs if addresses[a] != addresses[b]],
        [(tuple(tensor.shape), tensor.dtype) for tensor in fresh],
        [launch.prepare([addresses.index(tensor.data_ptr()) for tensor in launch.tensors]) for launch in launches],
        type(result) if isinstance(result, tuple) else None,
        [places[_view_of(tensor)] for tensor in returned],
    )

"""The launch cache: repeat an op's launches without rerunning the Python code that chose them.

The checks, the table look-up and the launcher take several times as long as a launch. They depend only on the
call signature: the plain arguments, and the tensors' shapes, strides, dtypes and alignment. So the second call with a
signature records its allocations and launches as a plan, and later calls run that plan on their own tensors.

A plan holds nothing else. A call that also runs a torch op, or that launches on a tensor which is neither an argument
nor its own allocation, gets no plan: it bypasses the launch cache and checks its arguments every time.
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
from ._call_signature import describe, layout_guard

Tensors = tuple[torch.Tensor, ...]
# A function that takes a call's positional arguments as a tuple and its keyword arguments as a dict.
Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]

plans: collections.OrderedDict[tuple[Any, ...], tuple["_Layout", ...]] = collections.OrderedDict()

_MAX_PLANS = 4096
_MAX_LAYOUTS = 16  # per key
_ALLOCATING = {f"aten::{name}" for name in ("empty.memory_format", "empty_like", "empty_strided", "new_empty")}


@dataclasses.dataclass(slots=True)
class _Layout:
    """One set of strides, dtypes and devices. Planning costs as much as a call, so it waits for the second call."""

    matches: Callable[..., bool]
    seen_once: bool = True
    plan: "_Plan | None" = None  # stays None if the call cannot be cached, as with the reference back end


@dataclasses.dataclass(eq=False)
class _Positions:
    """The positions of the containers and of the written argument, for one op and one way of passing its arguments."""

    containers: tuple[int, ...]
    written: int | None


class LaunchCache:
    """Caches the launches of `function`, whose parameters are `names`, and which overwrites the one named `writes`.

    `containers` names the parameters that are a tuple or a dataclass of tensors and plain values.
    """

    def __init__(self, function: Call, names: Sequence[str], containers: Collection[str], writes: str | None) -> None:
        @functools.lru_cache(maxsize=256)
        def positions(positional: int, *keywords: str) -> _Positions:
            given = [*names[:positional], *keywords]
            nested = tuple(position for position, name in enumerate(given) if name in containers)
            return _Positions(nested, given.index(writes) if writes in given else None)

        self._function, self._positions = function, positions

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], traced: Call | None = None) -> Any:
        """Run the call, from its plan if it has one. While the call is being traced, `traced` is called instead."""
        values, positions = (*args, *kwargs.values()), self._positions(len(args), *kwargs)
        # A dispatch mode may be a tracer or an outer op's recorder. Under other tracers, the layout guard fails.
        bypass = dry_run.get() is not None or dispatch_mode_count()
        described = None if bypass else describe(values, positions.containers)
        layout = None
        if described is not None:
            key, tensors, addresses = (positions, described[0]), described[1], described[2]
            for layout in plans.get(key, ()):
                if layout.matches(*tensors):
                    if (plan := layout.plan) is not None and plan.has_no_overlap(addresses):
                        return plan.run(tensors, addresses)
                    break
            else:
                layout = None
        if traced is not None and is_tracing(values):
            return traced(args, kwargs)
        if described is not None and tensors:
            if layout is None:
                _add_layout(key, tensors)
            elif layout.seen_once:
                with _Recorder() as recorder:
                    result = self._function(args, kwargs)
                layout.plan = _make_plan(tensors, _written_addresses(values, positions), recorder, result)
                layout.seen_once = False
                return result
        return self._function(args, kwargs)


def _add_layout(key: tuple[Any, ...], tensors: Tensors) -> None:
    plans[key] = (_Layout(layout_guard(tensors)), *plans.get(key, ()))[:_MAX_LAYOUTS]
    if len(plans) > _MAX_PLANS:
        with contextlib.suppress(KeyError):  # another thread has emptied it
            plans.popitem(last=False)


def _written_addresses(values: tuple[Any, ...], positions: _Positions) -> list[int]:
    """The addresses of the tensors that the call overwrites."""
    written = None if positions.written is None else values[positions.written]
    return [t.data_ptr() for t in (written if isinstance(written, tuple) else [written]) if t is not None]


class _Recorder(LightDispatchMode):
    """Collects a call's launches and allocations, and notices any other work that it does."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.allocated: list[torch.Tensor] = []
        self.did_other_work = False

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
        elif not (func.is_view and isinstance(result, torch.Tensor) and result.data_ptr() == args[0].data_ptr()):
            self.did_other_work = True
        return result


class _Plan(NamedTuple):
    """A call's allocations and launches. Tensors are indexed with the call's arguments first, then `allocations`."""

    written: list[int]
    overlaps: list[tuple[int, int, int, int]]  # tensors i and j may overlap if low < address i - address j < high
    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    starts: list[Start]
    result_type: Any
    result: list[int]

    def has_no_overlap(self, addresses: list[int]) -> bool:
        for i, j, low, high in self.overlaps:  # noqa: SIM110, since a generator is slower
            if low < addresses[i] - addresses[j] < high:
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


def _make_plan(given: Tensors, written_addresses: list[int], recorder: _Recorder, result: Any) -> _Plan | None:
    launches, allocated = recorder.launches, recorder.allocated
    tensors = [*given, *allocated]
    if recorder.did_other_work or not launches or not all(t.numel() for t in tensors):
        return None  # empty tensors are excluded because they have no address
    if not all(tensor.is_contiguous() and tensor.dim() and tensor.device == given[0].device for tensor in allocated):
        return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    if not all(each.is_repeatable and all(t.data_ptr() in addresses for t in each.tensors) for each in launches):
        return None
    # Results are matched by view, not identity: torch.empty returns a different object from the one that was recorded.
    index_of = {_view_of(tensor): i for i, tensor in enumerate(tensors)}
    returned = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    if not all(isinstance(tensor, torch.Tensor) and _view_of(tensor) in index_of for tensor in returned):
        return None
    # If two arguments are the same view, the plan must return the one that the call returned.
    index_of |= {_view_of(tensor): i for i, tensor in enumerate(given) if any(tensor is t for t in returned)}

    spans = [byte_span(tensor) for tensor in given]
    written = [i for i in range(len(given)) if addresses[i] in written_addresses]
    pairs = {(min(i, j), max(i, j)) for i in written for j in range(len(given))}
    return _Plan(
        written,
        [(i, j, -spans[i], spans[j]) for i, j in pairs if addresses[i] != addresses[j]],
        [(tuple(tensor.shape), tensor.dtype) for tensor in allocated],
        [launch.prepare([addresses.index(tensor.data_ptr()) for tensor in launch.tensors]) for launch in launches],
        type(result) if isinstance(result, tuple) else None,
        [index_of[_view_of(tensor)] for tensor in returned],
    )

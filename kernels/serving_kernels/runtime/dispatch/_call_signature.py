"""The call signature, which is all that an op's checks and launcher depend on: a key, and a guard on tensor layouts.

Computing it is most of a cached call's cost besides the launch. So arguments are classified by type only once, and
strides, dtypes and devices are not read into Python: the guard that `torch.compile` uses compares them in one call.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch

from ..sizes import SECTOR_BYTES
from ..torch_private import TensorGuards

Values = tuple[Any, ...]

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_address, _shape = torch.Tensor.data_ptr, operator.attrgetter("shape")


class _Splitter:
    """Splits arguments of one sequence of types into tensors, floats and the rest. In a key, it tells 1 from True."""

    def __init__(self, kinds: tuple[type, ...], containers: tuple[int, ...]) -> None:
        def where(*wanted: type) -> list[int]:
            return [position for position, kind in enumerate(kinds) if kind in wanted]

        tensors, plain, floats = where(*_TENSORS), where(bool, int, str), where(float)
        self.is_cacheable = len({*tensors, *plain, *floats, *where(type(None)), *containers}) == len(kinds)
        self.tensors, self.plain, self.floats = map(_tuple_getter, (tensors, plain, floats))
        self.packed = struct.Struct(f"{len(floats)}d").pack  # compared as numbers, 0.0 would equal -0.0


def _tuple_getter(positions: list[int]) -> Callable[[Values], Values]:
    """Like `operator.itemgetter`, but the getter returns a tuple even for fewer than two positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


_splitter_for = functools.lru_cache(maxsize=1024)(_Splitter)


def describe(values: Values, containers: tuple[int, ...] = ()) -> tuple[Values, Values, list[int]] | None:
    """Return a call's key, its tensors and their addresses, or None if an argument's type cannot be part of a key.

    The arguments at `containers` are None, a tuple or a dataclass, and their items count as arguments too.
    """
    try:
        for position in containers:
            if (items := values[position]) is not None:
                values += items if isinstance(items, tuple) else (*items.__dict__.values(),)
        if not (splitter := _splitter_for((*map(type, values),), containers)).is_cacheable:
            return None
        tensors = splitter.tensors(values)
        # Read addresses and shapes first: they raise for a sparse or nested tensor, on which a guard aborts Python.
        addresses = [*map(_address, tensors)]
        key = splitter, splitter.packed(*splitter.floats(values)), splitter.plain(values), *map(_shape, tensors)
    except (AttributeError, RuntimeError):  # not a container, or a tensor without storage, as under vmap
        return None
    # Launchers depend on an address only through its offset in a sector. The key also records aliased tensors.
    if math.gcd(SECTOR_BYTES, *addresses) < SECTOR_BYTES or len({*addresses}) < len(addresses):
        identities = [*map(id, tensors)]
        offsets = [address % SECTOR_BYTES for address in addresses]
        key += (*offsets, *map(addresses.index, addresses), *map(identities.index, identities))
    return key, tensors, addresses


def layout_guard(tensors: Values) -> Callable[..., bool]:
    """Return a function that tests whether another call's tensors have the strides, dtypes and devices of these."""
    # The guard fails if it is given one tensor twice.
    distinct = _tuple_getter([*{id(tensor): position for position, tensor in enumerate(tensors)}.values()])
    guarded = distinct(tensors)
    matches = TensorGuards(*guarded, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return matches if len(guarded) == len(tensors) else lambda *given: matches(*distinct(given))

"""Everything about a call that its checks and its launcher can see, as a key and a test of its tensors' layouts.

This is most of what a repeated call costs besides its launch. So arguments are sorted by type only once, and
strides, types and devices are not read into Python: the guard that `torch.compile` uses compares them all in one call.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels.runtime.torch_private import TensorGuards

from ..sizes import SECTOR_BYTES

Values = tuple[Any, ...]

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_address, _shape = torch.Tensor.data_ptr, operator.attrgetter("shape")


class _Form:
    """Where the arguments of each kind are, for one sequence of types. Being part of a key, it tells 1 from True."""

    def __init__(self, kinds: tuple[type, ...], containers: tuple[int, ...]) -> None:
        def where(*wanted: type) -> list[int]:
            return [position for position, kind in enumerate(kinds) if kind in wanted]

        tensors, plain, floats = where(*_TENSORS), where(bool, int, str), where(float)
        self.is_known = len({*tensors, *plain, *floats, *where(type(None)), *containers}) == len(kinds)
        self.tensors, self.plain, self.floats = map(_picker, (tensors, plain, floats))
        self.packed = struct.Struct(f"{len(floats)}d").pack  # as numbers, 0.0 and -0.0 are equal


def _picker(positions: list[int]) -> Callable[[Values], Values]:
    """Given fewer than two positions, itemgetter would not return a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


_form_of = functools.lru_cache(maxsize=1024)(_Form)


def describe(values: Values, containers: tuple[int, ...] = ()) -> tuple[Values, Values, list[int]] | None:
    """A key, the tensors and their addresses; or None if an argument is of a kind that a key cannot stand for.

    The arguments at `containers` are None, a tuple or a dataclass, and their items count as arguments too.
    """
    try:
        for position in containers:
            if (items := values[position]) is not None:
                values += items if isinstance(items, tuple) else (*items.__dict__.values(),)
        if not (form := _form_of((*map(type, values),), containers)).is_known:
            return None
        tensors = form.tensors(values)
        # Both must be read before a guard sees a tensor: one without strides, sparse or nested, aborts the process.
        addresses = [*map(_address, tensors)]
        key = form, form.packed(*form.floats(values)), form.plain(values), *map(_shape, tensors)
    except (AttributeError, RuntimeError):  # no container after all, or a tensor without storage, as under vmap
        return None
    # No launcher asks more of an address than where it lies in a sector.
    if math.gcd(SECTOR_BYTES, *addresses) < SECTOR_BYTES or len({*addresses}) < len(addresses):
        identities = [*map(id, tensors)]
        offsets = [address % SECTOR_BYTES for address in addresses]
        key += (*offsets, *map(addresses.index, addresses), *map(identities.index, identities))
    return key, tensors, addresses


def layout_test(tensors: Values) -> Callable[..., bool]:
    """Tells whether the tensors of a call with the same key have the strides, types and devices of these."""
    # The guard fails if it is given one tensor twice.
    distinct = _picker([*{id(tensor): position for position, tensor in enumerate(tensors)}.values()])
    guarded = distinct(tensors)
    fits = TensorGuards(*guarded, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return fits if len(guarded) == len(tensors) else lambda *given: fits(*distinct(given))

"""A key for everything about a call that its checks and its launcher can see, made in a few microseconds.

It is most of what a repeated call costs besides its launch, so the arguments are sorted by type only once.
"""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch

Values = tuple[Any, ...]

_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_PLAIN = frozenset([bool, int, str])
# No launcher asks more of an address than where it lies in a sector.
_SECTOR_BYTES = 32


class _Form:
    """Where the arguments of each kind are, for one sequence of types. Being part of a key, it tells 1 from True."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        def where(test: Callable[[type], bool]) -> list[int]:
            return [position for position, kind in enumerate(kinds) if test(kind)]

        tensors, plain, floats = where(_TENSORS.__contains__), where(_PLAIN.__contains__), where(lambda k: k is float)
        self.nested = where(lambda kind: issubclass(kind, tuple) or hasattr(kind, "__dataclass_fields__"))
        self.is_known = len(tensors + plain + floats + self.nested) + kinds.count(type(None)) == len(kinds)
        self.tensors, self.plain, self.floats = map(_picker, (tensors, plain, floats))
        self.packed = struct.Struct(f"{len(floats)}d").pack  # as numbers, 0.0 and -0.0 are equal


def _picker(positions: list[int]) -> Callable[[Values], Values]:
    """Given fewer than two positions, itemgetter would not return a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


_form_of = functools.lru_cache(maxsize=1024)(_Form)


def describe(values: Values) -> tuple[Values, Values, list[int]] | None:
    """A key, the tensors and their addresses; or None if an argument is of a kind that a key cannot stand for.

    An argument may be a tuple of tensors, or a dataclass of tensors and plain values.
    """
    form = _form_of(tuple(map(type, values)))
    if nested := form.nested:
        for position in nested:
            if not isinstance(items := values[position], tuple):
                values += tuple(vars(items).values())
            elif items and type(items[0]) in _TENSORS:
                values += items
            else:
                return None
        form = _form_of(tuple(map(type, values)))
    if not form.is_known or form.nested != nested:
        return None
    key, tensors, addresses = [form, form.packed(*form.floats(values)), *form.plain(values)], form.tensors(values), []
    try:
        for tensor in tensors:
            addresses.append(address := tensor.data_ptr())
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % _SECTOR_BYTES
    except RuntimeError:  # it has no storage, as under vmap
        return None
    if len(set(addresses)) < len(addresses):
        key += map(addresses.index, addresses)
    return tuple(key), tensors, addresses

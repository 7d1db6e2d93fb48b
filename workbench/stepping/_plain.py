"""Convert the interpreter's values and memory accesses to the plain data that a step holds."""

from typing import Any

import numpy as np
import triton.language as tl

from serving_kernels.tooling import Bounds, widened

from ._result import OTHER_MEMORY, Access, Pointers


def plain_value(value: Any, bounds: Bounds) -> Any:
    if isinstance(value, tl.tensor):
        if not hasattr(value.handle, "data"):
            return "a block pointer"
        data, shape, dtype = widened(value.handle).data.copy(), tuple(map(int, value.shape)), value.dtype.scalar
        data = data.reshape(shape) if data.size == np.prod(shape) else data  # a scalar is kept in an array of one
        if dtype.is_ptr():
            return _pointers(data.astype(np.int64), getattr(value.handle, "origin", None), bounds)
        return data
    value = value.value if isinstance(value, tl.constexpr) else value
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    return str(value) if isinstance(value, tl.dtype) else getattr(value, "__name__", type(value).__name__)


def _pointers(addresses: np.ndarray, origin: str | None, bounds: Bounds) -> Pointers:
    owners = [origin] if origin else list(bounds.owners(addresses))
    if len(owners) != 1 or owners[0] == OTHER_MEMORY:
        return Pointers(OTHER_MEMORY, addresses)
    tensor = bounds.tensors[owners[0]]
    return Pointers(owners[0], np.asarray((addresses - tensor.data_ptr()) // tensor.itemsize))


def accesses(kind: str, pointers: Any, active: np.ndarray, bounds: Bounds) -> list[Access]:
    """Make one access per tensor, since pointers that were loaded or chosen by `tl.where` may reach several."""
    addresses = pointers.data.astype(np.int64)
    if origin := getattr(pointers, "origin", None):
        return [Access(origin, _pointers(addresses, origin, bounds).offsets, kind, active)]
    owners = bounds.owners(addresses)
    stray = ~np.any([np.zeros_like(active), *owners.values()], axis=0)
    if stray.any():
        # The stray access goes last, where the views look for the one that faulted. It is attributed to the
        # nearest tensor, which for a masked-off access is the one whose end it has just passed.
        name = bounds.nearest(int(addresses[stray][0])) if bounds.is_enforced else OTHER_MEMORY
        owners[name] = owners.pop(name, stray) | stray
    return [
        Access(name, _pointers(addresses[lanes], name, bounds).offsets, kind, active[lanes])
        for name, lanes in owners.items()
    ]

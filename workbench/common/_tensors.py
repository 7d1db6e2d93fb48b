"""Find and replace the tensors inside arguments and results, however they are nested."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels.tooling import span


def map_tensors(function: Callable[[str, torch.Tensor], Any], value: Any, path: str = "") -> Any:
    """Copy `value`, replacing each tensor by `function(path, tensor)`. Paths look like `post.load` or `result[0]`."""

    def field(name: str, item: Any) -> Any:
        return map_tensors(function, item, f"{path}.{name}" if path else name)

    if isinstance(value, torch.Tensor):
        return function(path, value)
    if isinstance(value, dict):
        return {name: field(str(name), item) for name, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(field, value._fields, value))
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item, f"{path}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for member in dataclasses.fields(value):
            object.__setattr__(result, member.name, field(member.name, getattr(value, member.name)))
        return result
    return value


def tensors_in(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    map_tensors(found.setdefault, value, path)
    return found


def map_distinct(function: Callable[[str, torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Like `map_tensors`, but a tensor that occurs twice is mapped once and stays one tensor."""
    done: dict[int, torch.Tensor] = {}

    def once(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = function(path, tensor)
        return done[id(tensor)]

    return map_tensors(once, value)


def copies_on(device: str, value: Any) -> Any:
    """Copy the tensors in `value` to `device`. Views keep their strides and offsets, and still share their memory."""
    storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}

    def copied(_: str, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if (key := (tensor.device, storage.data_ptr())) not in storages:
            storages[key] = torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_distinct(copied, value)


def meta_tensor(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(offset + span(shape, strides), dtype=dtype, device="meta").as_strided(shape, strides, offset)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """View the tensor as integers, so that NaN equals itself and -0.0 differs from 0.0."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])

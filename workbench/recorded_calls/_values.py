"""Copy a call's arguments, and list the properties that make up its signature."""

import copy
import dataclasses
import enum
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..declaring import plain

_SCALARS = (bool, int, float, str, enum.Enum, torch.dtype, torch.device)


@dataclasses.dataclass(frozen=True)
class NotRecorded:
    """Stands for an argument that is neither a plain tensor nor plain data, such as a model's cache object."""

    kind: str

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def is_triton_dtype(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("triton.language"), "dtype", ()))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or a dataclass."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, NotRecorded)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def frozen(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Copy the containers in `value`, so that the call cannot change them. The tensors are not copied yet."""
    if isinstance(value, torch.Tensor):
        return value if _is_plain(value) else NotRecorded(f"{type(value).__name__} without plain memory")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (*_SCALARS, NotRecorded)) or is_triton_dtype(value):
        return value
    if isinstance(value, getattr(sys.modules.get("triton.language"), "constexpr", ())):
        return frozen(vars(value)["value"], parents)
    if id(value) in parents:
        return NotRecorded(f"{type(value).__name__} that contains itself")
    parents = (*parents, id(value))
    if isinstance(value, dict):
        if all(isinstance(key, (str, int)) for key in value):
            return {key: frozen(item, parents) for key, item in value.items()}
    elif (fields := fields_of(value)) is not None:
        fields = {name: frozen(item, parents) for name, item in fields.items()}
        return type(value)(**fields) if isinstance(value, tuple) else with_fields(copy.copy(value), fields)
    elif isinstance(value, (list, tuple)):
        items = [frozen(item, parents) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return NotRecorded(type(value).__name__)


def with_fields(instance: Any, fields: dict[str, Any]) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _is_plain(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_encoded = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    if tensor.layout != torch.strided or is_wrapper or is_encoded or tensor.is_meta:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:  # inside `torch.vmap` and its relatives
        return False
    return True


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and scalar, under the path that `tensors_in` uses."""
    if (fields := value if isinstance(value, dict) else fields_of(value)) is not None:
        for name, item in fields.items():
            yield from leaves(item, f"{path}.{name}" if path else str(name))
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def not_recorded(arguments: dict[str, Any]) -> dict[str, str]:
    """The type of each value that could not be recorded, by its path."""
    return {path: leaf.kind for path, leaf in leaves(arguments) if isinstance(leaf, NotRecorded)}


def properties(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each size, scalar and dtype, in that order, under names such as `x_dim0`, `eps` and `x_dtype`."""
    found = dict(leaves(arguments))
    tensors = {path: leaf for path, leaf in found.items() if isinstance(leaf, torch.Tensor)}
    sizes = {f"{path}_dim{axis}": size for path, t in tensors.items() for axis, size in enumerate(t.shape)}
    scalars = {path: leaf for path, leaf in found.items() if path not in tensors}
    return sizes | scalars | {f"{path}_dtype": tensor.dtype for path, tensor in tensors.items()}


def strides(arguments: dict[str, Any]) -> dict[str, int]:
    tensors = [(path, leaf) for path, leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return {f"{path}_stride{axis}": step for path, tensor in tensors for axis, step in enumerate(tensor.stride())}


def described(value: Any) -> str:
    """An argument in short, such as `int64[4, 2]`."""
    if isinstance(value, torch.Tensor):
        layout = "" if value.is_contiguous() else f" strides {list(value.stride())}"
        return f"{described(value.dtype)}{list(value.shape)}{layout}"
    if (fields := fields_of(value)) is not None:
        shown = (f"{name}={described(item)}" for name, item in fields.items() if item is not None)
        return f"{type(value).__name__}({', '.join(shown)})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={described(item)}" for name, item in value.items())
    if isinstance(value, (list, tuple)):
        return f"[{', '.join([*map(described, value[:4]), *['...'] * (len(value) > 4)])}]"
    return str(plain({"": value})[""])

"""Read an op's parameters from its function's annotations, and check a call's arguments against them."""

import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch

from .. import arguments as check


def union_members(annotation: Any) -> list[Any]:
    """The members of a union type, without their type arguments: `[tuple, NoneType]` for `tuple[int, ...] | None`."""
    members = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    return [typing.get_origin(member) or member for member in members]


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.signature = inspect.signature(function, eval_str=True)
        listed = self.signature.parameters.values()
        self.positional = [each.name for each in listed if each.kind is each.POSITIONAL_OR_KEYWORD]
        kinds = {each.name: union_members(each.annotation) for each in listed}
        self.dataclasses: dict[str, Any] = {name: kind for name, (kind, *_) in kinds.items() if is_dataclass(kind)}
        self.tuples = [name for name in kinds if tuple in kinds[name]]
        self.numbers_or_tensors = {
            name: kind for name, (kind, *rest) in kinds.items() if kind in (int, float) and rest == [torch.Tensor]
        }
        self._names, self._required = set(kinds), [each.name for each in listed if each.default is each.empty]
        self._optional = {name for name in kinds if types.NoneType in kinds[name]}
        self._types = {name: first for name, (first, *rest) in kinds.items() if rest in ([], [types.NoneType])}

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """Check the arguments' types and that all tensors share a device. NumPy numbers become Python numbers."""
        tensors = {}
        for name, value in given.items():
            if (kind := self._types.get(name)) is torch.Tensor and type(value) is kind:  # the usual case
                tensors[name] = value
                continue
            if kind is str or kind is bool or (value is None and name in self._optional):
                continue
            if kind is float:
                given[name] = check.number(name, value)
            elif kind is int:
                given[name] = check.integer(name, value, -(2**63), 2**63 - 1)
            elif (kind is torch.Tensor or (kind and name in self.dataclasses)) and not isinstance(value, kind):
                needed = "tensor" if kind is torch.Tensor else kind.__name__
                raise TypeError(f"{name} is {type(value).__name__} but must be a {needed}")
            elif isinstance(value, torch.Tensor):
                tensors[name] = value
            elif kind and name in self.dataclasses:
                items = ((key, getattr(value, key)) for key in kind.__dataclass_fields__)
                tensors |= {f"{name}.{key}": item for key, item in items if isinstance(item, torch.Tensor)}
        if len({tensor.device for tensor in tensors.values()}) > 1:
            first = next(tensors[name] for name in self.signature.parameters if name in tensors)
            for name, tensor in tensors.items():
                check.on_device(name, tensor, first.device)
        return given

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A faster `Signature.bind`. A missing or unknown argument raises only later, when the function is called."""
        given = {name: value for name, value in zip(self.positional, args, strict=False)}  # noqa: C416, for Dynamo
        given.update(kwargs)
        if len(given) < len(args) + len(kwargs):
            self.signature.bind(*args, **kwargs)  # raises the usual TypeError for surplus or duplicate arguments
        return given

    def require_complete(self, given: dict[str, Any]) -> None:
        """For a traced call, where the schema's flattened fields would otherwise pass for parameters."""
        if any(name not in self._names for name in given) or any(name not in given for name in self._required):
            self.signature.bind(**given)
        for name, kind in self.dataclasses.items():
            if name in given and given[name] is None and name not in self._optional:
                raise TypeError(f"{name} is NoneType but must be a {kind.__name__}")

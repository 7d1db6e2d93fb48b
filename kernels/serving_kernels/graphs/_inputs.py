"""Describe and check the batched inputs of a `GraphRunner`."""

from collections.abc import Mapping
from typing import Any

import torch

LIVE = "live_tokens"


class Inputs:
    """Each input's dtype and row shape, taken from an example, and its padding value."""

    def __init__(self, examples: Mapping[str, torch.Tensor], padding: Mapping[str, float]) -> None:
        if not isinstance(examples, Mapping):
            raise TypeError(f"examples is {type(examples).__name__} but must be a dict of tensors by argument name")
        if not examples or LIVE in examples:
            raise ValueError(f"examples has {list(examples)} but needs an input, and the runner itself passes {LIVE}")
        for name, example in examples.items():
            _check_has_rows(name, example)
        self.device = next(iter(examples.values())).device
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"examples are on {self.device} but must be on a CPU or a CUDA GPU")
        self._specs = {name: (example.shape[1:], example.dtype) for name, example in examples.items()}
        for name, example in examples.items():
            self._check(name, example)
        if not isinstance(padding, Mapping):
            raise TypeError(f"padding is {type(padding).__name__} but must be a dict of numbers by argument name")
        for name, value in padding.items():
            if name not in examples:
                raise ValueError(f"padding has {name}, but the inputs are {', '.join(examples)}")
            _check_fits(f"padding[{name!r}]", value, examples[name].dtype)
        self.padding = {name: padding.get(name, 0) for name in examples}

    def buffers(self, rows: int) -> dict[str, torch.Tensor]:
        with torch.inference_mode(False):  # or they could not be written outside that mode
            return {
                name: torch.full((rows, *shape), self.padding[name], dtype=dtype, device=self.device)
                for name, (shape, dtype) in self._specs.items()
            }

    def rows_of(self, inputs: dict[str, Any]) -> int:
        """Check the inputs and return their row count. `copy_` would silently broadcast, cast or change device."""
        if inputs.keys() != self._specs.keys():
            raise TypeError(f"the inputs are {list(inputs)} but must be {list(self._specs)}")
        counts = {self._check(name, value) for name, value in inputs.items()}
        if len(counts) > 1:
            listed = " and ".join(f"{name} has {len(value)}" for name, value in inputs.items())
            raise ValueError(f"the inputs must have the same number of rows, but {listed}")
        return counts.pop()

    def _check(self, name: str, value: Any) -> int:
        _check_has_rows(name, value)
        (row, dtype), shape = self._specs[name], value.shape
        if value.dtype != dtype:
            raise TypeError(f"{name} is {value.dtype} but must be {dtype}, as its example was")
        if shape[1:] != row:
            raise ValueError(f"{name} has shape {list(shape)} but must have [{', '.join(['rows', *map(str, row)])}]")
        if value.device != self.device:
            raise ValueError(f"{name} is on {value.device} but the runner is on {self.device}")
        return shape[0]


def _check_has_rows(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__} but must be a tensor")
    if not value.dim():
        raise ValueError(f"{name} has no dimensions but must have a row for each token")


def _check_fits(name: str, value: Any, dtype: torch.dtype) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} is {type(value).__name__} but must be a number")
    try:
        held = torch.full((), value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        held = None
    if held is None or not (dtype.is_floating_point or held.item() == value):
        raise ValueError(f"{name} is {value}, which {dtype} cannot hold")

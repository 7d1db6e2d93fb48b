"""Argument checks that the public functions share. Each error names the argument."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
_FP32_MAX = torch.finfo(torch.float32).max


def tensor(
    name: str, value: Any, dtypes: Collection[torch.dtype], dims: Collection[int], device: torch.device | None = None
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__} but must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} is {value.dtype} but must be {' or '.join(map(str, dtypes))}")
    if value.dim() not in dims:
        needed = " or ".join(map(str, dims))
        raise ValueError(f"{name} has shape {list(value.shape)} but must have {needed} dimensions")
    if value.dim() and value.shape[-1] > 1 and value.stride(-1) != 1 and value.numel():
        raise ValueError(f"{name} has stride {value.stride(-1)} in its last dimension but needs 1")
    if device is not None:
        on_device(name, value, device)


def shape(name: str, value: torch.Tensor, needed: Sequence[int], reason: str = "") -> None:
    if list(value.shape) != list(needed):
        since = f", since {reason}" if reason else ""
        raise ValueError(f"{name} has shape {list(value.shape)} but must have {list(needed)}{since}")


def on_device(name: str, value: torch.Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} but the other tensors are on {device}")


def distinct_rows(name: str, value: torch.Tensor) -> None:
    """Raise if the rows overlap, which they must not in a matrix that a kernel writes."""
    if value.shape[0] > 1 and value.stride(0) < value.shape[1]:
        raise ValueError(f"{name} is written, but its rows overlap: stride {value.stride(0)}, width {value.shape[1]}")


def integer(name: str, value: Any, low: int, high: int = 2**31 - 1, bound: str = "") -> int:
    """Return `value` as an int in [low, high]. `bound` is added to the error, to say where `high` comes from."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} is {type(value).__name__} but must be an integer")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} is {value} but must be {low} to {high}" + (f", {bound}" if bound else ""))
    return int(value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} is {type(value).__name__} but must be a number")
    if not abs(float(value)) <= _FP32_MAX:
        raise ValueError(f"{name} is {value} but must be finite in fp32")
    return float(value)


def one_of(name: str, value: Any, options: tuple[Any, ...]) -> None:
    if isinstance(value, torch.Tensor) or value not in options:
        raise ValueError(f"{name} is {value!r} but must be {' or '.join(map(repr, options))}")

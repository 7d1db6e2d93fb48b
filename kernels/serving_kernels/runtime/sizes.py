"""Arithmetic on sizes, and the memory that a tensor covers."""

from collections.abc import Sequence

import torch

SECTOR_BYTES = 32  # the smallest unit in which a GPU reads or writes global memory


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last, the gaps between rows included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def byte_span(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.itemsize

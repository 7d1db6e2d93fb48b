"""Helpers shared by the launchers of all our CUDA kernels."""

import functools
import math
import re
from pathlib import Path

import torch

from ._kernel import CudaKernel, Define

Defines = dict[str, Define]

_PACKAGE = Path(__file__).parents[2]


def shipped_kernel(path: str, name: str) -> CudaKernel:
    """Load a kernel and its headers. `path`, and the names in `#include "..."` lines, are relative to the package."""
    texts, pending = {}, [path]
    while pending:
        if (file := pending.pop()) not in texts:
            texts[file] = (_PACKAGE / file).read_text(encoding="utf-8")
            pending += re.findall(r'(?m)^#include "(.+)"', texts[file])
    return CudaKernel(texts.pop(path), name, headers=texts, filename=Path(path).name)


def pack_width(*tensors: torch.Tensor) -> int:
    """The elements per vectorised load (up to 16 bytes): the largest count that divides each row's start and length."""
    width = 16 // tensors[0].itemsize
    for tensor in tensors:
        width = math.gcd(width, tensor.data_ptr() // tensor.itemsize, tensor.shape[-1], *tensor.stride()[:-1])
    return width


def element_type(tensor: torch.Tensor | None) -> torch.dtype:
    """The tensor's dtype. An absent tensor is passed as a null pointer, which still needs a type."""
    return torch.int32 if tensor is None else tensor.dtype


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The GPU's number of SMs, for sizing a grid. A compile-only launch may have no GPU, and then gets an H100's."""
    return torch.cuda.get_device_properties(device.index).multi_processor_count if device.type == "cuda" else 132

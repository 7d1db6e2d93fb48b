"""Pieces that the launchers of all our CUDA kernels share."""

import functools
import math
import re
from pathlib import Path

import torch

from ._kernel import CudaKernel, Define

Defines = dict[str, Define]

_PACKAGE = Path(__file__).parents[2]


def shipped_kernel(path: str, name: str) -> CudaKernel:
    """`path`, and the names in `#include "..."` lines, are relative to the package."""
    texts, wanted = {}, [path]
    while wanted:
        if (file := wanted.pop()) not in texts:
            texts[file] = (_PACKAGE / file).read_text(encoding="utf-8")
            wanted += re.findall(r'(?m)^#include "(.+)"', texts[file])
    return CudaKernel(texts.pop(path), name, headers=texts, filename=Path(path).name)


def pack_width(*tensors: torch.Tensor) -> int:
    """The most elements, up to 16 bytes, that every row's start and length are a multiple of."""
    width = 16 // tensors[0].itemsize
    for tensor in tensors:
        width = math.gcd(width, tensor.data_ptr() // tensor.itemsize, tensor.shape[-1], *tensor.stride()[:-1])
    return width


def element_type(tensor: torch.Tensor | None) -> torch.dtype:
    """An absent tensor is a null pointer, which needs some type too."""
    return torch.int32 if tensor is None else tensor.dtype


def multiprocessors(device: torch.device) -> int:
    """For sizing a grid. Tensors that are only compiled for have no GPU, and get an H100's grid."""
    return _multiprocessors(device.index) if device.type == "cuda" else 132


@functools.cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count

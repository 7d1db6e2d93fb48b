"""The settings of the notebook's process that change what a launcher does, and that a worker must therefore share."""

from typing import NamedTuple

import torch
import triton
from triton.runtime import _allocation


def _allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def current_gpu() -> int:
    """The GPU that `torch.cuda.set_device` chose in this thread. Finding out does not start CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


class Settings(NamedTuple):
    # Of the scratch memory that TMA descriptors need. The function itself is not sent: Inductor's cannot be pickled.
    has_allocator: bool
    default_dtype: torch.dtype
    matmul_precision: str
    gpu: int

    @classmethod
    def current(cls) -> "Settings":
        has_allocator = not isinstance(_allocation._allocator.get(), _allocation.NullAllocator)
        return cls(has_allocator, torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision, current_gpu())

    def apply(self) -> None:
        if self.gpu != current_gpu():
            torch.cuda.set_device(self.gpu)
        if self.has_allocator:
            triton.set_allocator(_allocate)
        torch.set_default_dtype(self.default_dtype)
        torch.backends.cuda.matmul.fp32_precision = self.matmul_precision

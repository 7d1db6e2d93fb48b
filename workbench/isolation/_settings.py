"""The settings of the notebook's process that change what a launcher does, and that a worker must therefore share."""

from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import _allocation


class Settings(NamedTuple):
    allocator: Any  # of the scratch memory that TMA descriptors need
    default_dtype: torch.dtype
    matmul_precision: str

    @classmethod
    def current(cls) -> "Settings":
        return cls(_allocation._allocator.get(), torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision)

    def apply(self) -> None:
        triton.set_allocator(self.allocator)
        torch.set_default_dtype(self.default_dtype)
        torch.backends.cuda.matmul.fp32_precision = self.matmul_precision

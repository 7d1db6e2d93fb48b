"""Compile and launch kernels: CUDA C++ through NVRTC, Triton on a CPU, and tuned-table look-up."""

from ._cache import cache_dir
from ._cuda_kernel import CudaKernel, NoGpuError
from ._modes import compile_only, interpret, warm_up
from ._nvrtc import CompileError
from ._tables import Choice, reload_tables, tables_dir, tuned_choice
from ._target import Compiled, capability

__all__ = [
    "Choice",
    "CompileError",
    "Compiled",
    "CudaKernel",
    "NoGpuError",
    "cache_dir",
    "capability",
    "compile_only",
    "interpret",
    "reload_tables",
    "tables_dir",
    "tuned_choice",
    "warm_up",
]

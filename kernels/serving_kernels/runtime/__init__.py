"""Compile and launch kernels: CUDA C++ through NVRTC, Triton on a CPU, and tuned-table look-up."""

from .cuda import CompileError, CompileWarning, CudaKernel, cache_dir
from .dispatch import Choice, reload_tables, tables_dir, tuned_choice
from .modes import compile_only, interpret, warm_up
from .target import Compiled, NoGpuError, capability

__all__ = [
    "Choice",
    "CompileError",
    "CompileWarning",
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

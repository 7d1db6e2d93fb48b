"""CUDA C++ kernels: compile them with NVRTC, cache them on disk, and launch them on torch tensors."""

from ._cache import cache_dir
from ._kernel import CompileWarning, CudaKernel
from ._launchers import Defines, element_type, multiprocessors, pack_width, shipped_kernel
from ._nvrtc import CompileError, compiler_version

"""The fork server imports this once, before any worker is forked from it. Nothing here may initialise CUDA."""

import os

# A pool of Inductor's compilers would compete with host timings for the CPU.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch
import triton.runtime.cache

from serving_kernels.tooling import import_dynamo

triton.runtime.cache.triton_key()  # hashes all of Triton, which takes a second

# Each worker would otherwise import these itself: the interpreter uses ml_dtypes, and meta tensors use Dynamo.
if not torch.backends.cuda.is_built():
    import ml_dtypes  # noqa: F401

    import_dynamo()

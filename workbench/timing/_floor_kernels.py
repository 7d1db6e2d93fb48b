"""Kernels that do nothing, only read, or only write."""

import triton
import triton.language as tl

from serving_kernels.tooling import await_previous_kernel


@triton.jit
def nothing(x, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_previous_kernel(PDL)


@triton.jit
def read(x, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_previous_kernel(PDL)
    least = tl.min(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int32, bitcast=True))
    tl.store(x, 0.0, least < 0)  # never true, but the compiler must keep the load


@triton.jit
def write(x, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_previous_kernel(PDL)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, offsets.to(tl.float32))

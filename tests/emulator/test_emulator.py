"""The emulator finds the faults that it claims to."""

import pytest
import torch

from serving_kernels.runtime import CudaKernel

pytestmark = pytest.mark.emulated


def run(body):
    x = torch.arange(64, dtype=torch.int32)
    source = f'#include "runtime/cuda/pack.cuh"\nextern "C" __global__ void kernel(int* x) {{ {body} }}'
    CudaKernel(source, "kernel").launch(1, 64, x)
    return x.tolist()


def test_a_warp_instruction_stays_within_its_warp():
    assert run("x[threadIdx.x] = warp_max(x[threadIdx.x]);") == [31] * 32 + [63] * 32


def test_a_barrier_that_some_threads_skip():
    with pytest.raises(AssertionError, match="some threads never reach"):
        run("if (threadIdx.x < 5) __syncthreads();")


def test_a_misaligned_pack():
    with pytest.raises(AssertionError, match="misaligned"):
        run("Pack<int, 4> pack; pack.load(x + 1);")

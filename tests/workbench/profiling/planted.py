"""Kernels that each have one known bottleneck, and their mended twins."""

from pathlib import Path

import torch
import triton
import triton.language as tl

import workbench as wb
from serving_kernels.runtime import CudaKernel
from workbench.storage import save

RECORDED = Path(__file__).with_name("planted.json")


@wb.op(inputs=lambda n=4096: {"x": torch.randn(n, n), "out": torch.empty(n, n)}, writes=["out"])
def copy(x, out):
    out.copy_(x)


@triton.jit
def copy_kernel(x, out, load_step, load_start, n, TILES: tl.constexpr, BLOCK: tl.constexpr):
    for tile in range(TILES):
        index = (tl.program_id(0) * TILES + tile) * BLOCK + tl.arange(0, BLOCK)
        offsets = index % n * load_step + index // n * load_start
        values = tl.load(x + offsets)
        tl.store(out + offsets, values)


@triton.jit
def plain_copy_kernel(x, out, TILES: tl.constexpr, BLOCK: tl.constexpr):
    for tile in range(TILES):
        offsets = (tl.program_id(0) * TILES + tile) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(x + offsets))


@copy.impl
def coalesced(x, out):
    plain_copy_kernel[(x.numel() // 1024,)](x, out, 1, 1024)


@copy.impl
def uncoalesced(x, out):
    copy_kernel[(x.numel() // 1024,)](x, out, len(x), 1, len(x), 1, 1024)


@copy.impl
def small_grid(x, out):
    plain_copy_kernel[(8,)](x, out, x.numel() // 8192, 1024)


@wb.op(inputs=copy.inputs, writes=["out"])
def transpose(x, out):
    out.copy_(x.T)


TRANSPOSE = CudaKernel(
    """
extern "C" __global__ void transpose(const float* x, float* out, int n) {
  __shared__ float tile[32][32 + PADDING];
  for (int row = threadIdx.y; row < 32; row += 8)
    tile[row][threadIdx.x] = x[(blockIdx.y * 32 + row) * n + blockIdx.x * 32 + threadIdx.x];
  __syncthreads();
  for (int row = threadIdx.y; row < 32; row += 8) {
    const float value = tile[threadIdx.x][row];
    out[(blockIdx.x * 32 + row) * n + blockIdx.y * 32 + threadIdx.x] = value;
  }
}
""",
    "transpose",
)


@transpose.impl
def bank_conflicts(x, out, *, PADDING=0):
    TRANSPOSE.launch((len(x) // 32, len(x) // 32), (32, 8), x, out, len(x), defines={"PADDING": PADDING})


@transpose.impl
def padded(x, out):
    bank_conflicts.function(x, out, PADDING=1)


@wb.op(inputs=copy.inputs, writes=["out"])
def softmax(x, out):
    out.copy_(x.softmax(1))


@triton.jit
def softmax_kernel(x, out, ROWS: tl.constexpr, N: tl.constexpr):
    offsets = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N + tl.arange(0, N)
    logits = tl.load(x + offsets)
    powers = tl.exp(logits - tl.max(logits, 1)[:, None])
    tl.store(out + offsets, powers / tl.sum(powers, 1)[:, None])


@softmax.impl
def spills(x, out):
    softmax_kernel[(len(x) // 4,)](x, out, 4, len(x), num_warps=4, maxnreg=32)


@softmax.impl
def in_registers(x, out):
    softmax_kernel[(len(x),)](x, out, 1, len(x), num_warps=8)


def matrices(n=4096):
    return {"a": torch.randn(n, n, dtype=torch.float16), "b": torch.randn(n, n, dtype=torch.float16)}


@wb.op(inputs=matrices)
def product(a, b):
    return (a.float() @ b.float()).half()


@product.impl
def cublas(a, b):
    return a @ b


@wb.op(inputs=copy.inputs, writes=["out"], rtol=1e-3, atol=1e-3)
def iterate(x, out):
    for _ in range(256):
        x = x * 0.99 + 0.5
    out.copy_(x)


@triton.jit
def iterate_kernel(x, out):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + offsets)
    for _ in tl.static_range(256):
        values = values * 0.99 + 0.5
    tl.store(out + offsets, values)


@iterate.impl
def arithmetic(x, out):
    iterate_kernel[(x.numel() // 1024,)](x, out, enable_fp_fusion=True)


@copy.impl
def low_occupancy(x, out):
    HOGGING.launch(x.numel() // (64 * 64), 64, x, out, shared_bytes=100 * 1024)


HOGGING = CudaKernel(
    """
extern "C" __global__ void copy(const float* x, float* out) {
#pragma unroll 1
  for (int i = blockIdx.x * 4096 + threadIdx.x; i < (blockIdx.x + 1) * 4096; i += 64) out[i] = x[i];
}
""",
    "copy",
)

# Each name's implementation and case.
PLANTED = {
    impl.name: (impl, {}) for op in (copy, transpose, softmax, product, iterate) for impl in op if not impl.is_peer
}
PLANTED["tiny"] = coalesced, {"n": 64}


if __name__ == "__main__":
    # Needs a GPU. The recording lets a machine without one test what is said of these counters.
    save([wb.profile(impl, **case) for impl, case in PLANTED.values()], RECORDED)

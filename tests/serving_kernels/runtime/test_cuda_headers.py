"""CUDA C++ that nvcc accepts compiles here too."""

import pytest
import torch

from serving_kernels.runtime import CompileWarning, CudaKernel

# Each writes 32 to out[0], when 32 threads run it.
BODIES = {
    "": "int64_t n = uint8_t(32); out[0] = fminf(n, INFINITY);",
    "cuda.h cuda_runtime.h": "// using int64_t against overflow\nout[0] = fminf(int64_t(uint(32)), HUGE_VALF);",
    "algorithm cstdlib string.h": "out[0] = std::max<std::size_t>(32, 1);",
    "stdint.h": "out[0] = INT32_MAX / (uint64_t(1) << 26) + 1;",
    "cstdint": "std::int64_t n = 16; int64_t* p = &n; out[0] = *p * 2;",
    "math.h": "out[0] = floorf(fminf(M_PI * 10.2, INFINITY));",
    "cmath": "out[0] = std::sqrt(1024.0f) + std::isnan(out[1]);",
    "float.h": "out[0] = fminf(32, FLT_MAX);",
    "limits": "out[0] = std::numeric_limits<unsigned>::digits;",
    "mma.h": """
        using namespace nvcuda::wmma;
        fragment<matrix_a, 16, 16, 16, half, row_major> a;
        fragment<matrix_b, 16, 16, 16, half, col_major> b;
        fragment<accumulator, 16, 16, 16, float> c;
        fill_fragment(a, 1.0f); fill_fragment(b, 2.0f); fill_fragment(c, 0.0f);
        mma_sync(c, a, b, c);
        store_matrix_sync(out, c, 16, mem_row_major);""",
    "cooperative_groups.h cooperative_groups/reduce.h": """
        namespace cg = cooperative_groups;
        out[0] = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), 1.0f, cg::plus<float>());""",
    "cuda/barrier": """
        #pragma nv_diag_suppress static_var_with_dynamic_init
        __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
        if (threadIdx.x == 0) init(&barrier, 32);
        __syncthreads();
        barrier.arrive_and_wait();
        out[0] = int64_t(blockDim.x);""",
    "cub/block/block_reduce.cuh": """
        using Reduce = cub::BlockReduce<float, 32>;
        __shared__ Reduce::TempStorage storage;
        float total = Reduce(storage).Sum(1.0f);
        if (threadIdx.x == 0) out[0] = total;""",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("headers", BODIES)
def test_a_standard_header(headers):
    includes = "".join(f"#include <{name}>\n" for name in headers.split())
    kernel = CudaKernel(f"{includes}__global__ void kernel(float* out) {{\n{BODIES[headers]}\n}}", "kernel")
    assert kernel.compile("sm_90").cubin
    if torch.cuda.is_available():
        kernel.launch(1, 32, out := torch.zeros(256, device="cuda"))
        assert out[0] == 32


@pytest.mark.parametrize("own", ["typedef long int64_t;", "using int64_t = long;", "#define int64_t long"])
def test_a_source_may_declare_the_integer_types_itself(own):
    assert CudaKernel(f"{own}\n__global__ void kernel(int64_t* out) {{ *out = 1; }}", "kernel").compile("sm_90").cubin


def test_an_edit_to_an_included_file_is_compiled(tmp_path, cache):
    def compiled(value):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}\n")
        source = "#include <outer.h>\n__global__ void kernel(int* out) { *out = VALUE; }"
        return CudaKernel(source, "kernel", options=[f"-I{tmp_path}"]).compile("sm_90").cubin

    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    assert compiled(1) != compiled(2)
    with pytest.raises(ValueError, match="not a folder"):
        CudaKernel("", "kernel", options=[f"-I{tmp_path / 'nowhere'}"])


def test_a_warning_is_shown_even_from_the_cache(cache):
    source = "__device__ float twice(float v) { v * 2; }\n__global__ void kernel(float* x) { *x = twice(*x); }"
    for _ in range(2):
        with pytest.warns(CompileWarning, match="missing return statement"):
            CudaKernel(source, "kernel").compile("sm_90")


@pytest.mark.gpu
def test_static_and_dynamic_shared_memory_may_pass_48_kb_together():
    source = """
    __global__ void kernel(float* out) {
      __shared__ volatile float fixed[4096];
      extern __shared__ float sized[];
      fixed[threadIdx.x * 128] = 1;
      sized[10239 - threadIdx.x] = 2;
      __syncthreads();
      *out = fixed[128] + sized[10238];
    }"""
    CudaKernel(source, "kernel").launch(1, 32, out := torch.zeros(1, device="cuda"), shared_bytes=40 * 1024)
    assert out == 3

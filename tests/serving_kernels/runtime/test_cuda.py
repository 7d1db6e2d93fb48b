import subprocess
import sys

import pytest
import torch

import serving_kernels as sk
from serving_kernels.moe.reduce import cuda_impl
from serving_kernels.runtime import CompileError, CudaKernel, NoGpuError, compile_only, warm_up
from serving_kernels.runtime.cuda import _nvrtc
from tests.support import python

SOURCE = """
#include <cuda_bf16.h>
template <class T> __global__ void scale(const T* x, T* out, float factor, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = T(float(x[i]) * factor + OFFSET);
}
"""
DEFINES = {"OFFSET": 1}


@pytest.fixture
def builds(monkeypatch):
    """The programs that reach the compiler."""
    programs, build = [], _nvrtc.build
    monkeypatch.setattr(_nvrtc, "build", lambda program: programs.append(program) or build(program))
    return programs


def compiled(source=SOURCE, name="scale<float>", arch="sm_90", defines=DEFINES, **options):
    return CudaKernel(source, name, **options).compile(arch, defines=defines).cubin


def test_a_cached_binary_equals_a_fresh_compile(cache, builds):
    fresh, cached = compiled(), compiled()
    assert len(builds) == 1
    assert fresh == cached == _nvrtc.build(builds[0]).cubin
    assert fresh.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "change",
    [
        {"source": SOURCE.replace("+ OFFSET", "- OFFSET")},
        {"name": "scale<__nv_bfloat16>"},
        {"arch": "sm_80"},
        {"defines": {"OFFSET": 2}},
        {"options": ["--fmad=false"]},
    ],
)
def test_every_input_is_part_of_the_key(cache, change):
    assert compiled() != compiled(**change)


def test_headers_and_the_compiler_are_part_of_the_key(cache, builds, monkeypatch):
    source = '#include "offset.h"' + SOURCE
    assert len({compiled(source, defines={}, headers={"offset.h": f"#define OFFSET {n}"}) for n in (1, 2)}) == 2
    monkeypatch.setattr(_nvrtc, "compiler_version", lambda: "NVRTC 99.0")
    compiled(source, defines={}, headers={"offset.h": "#define OFFSET 1"})
    assert len(builds) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"options": ["--pre-include=/tmp/a.h"]},
        {"source": '#include "/tmp/a.h"' + SOURCE},
        {"source": "#include NAMED" + SOURCE},
    ],
)
def test_files_that_the_key_cannot_cover_are_refused(change):
    with pytest.raises(ValueError, match="pass their text in headers"):
        compiled(**change)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"?", lambda b: b"\xff\xfe"]
)
def test_a_damaged_entry_is_compiled_again(cache, builds, damage):
    good = compiled()
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert compiled() == good
    assert compiled() == good
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_warns(cache):
    cache.write_text("a file, not a folder")
    with pytest.warns(UserWarning, match="SERVING_KERNELS_CACHE"):
        assert compiled()


def test_processes_share_the_cache_safely(cache, builds):
    script = f"""
from serving_kernels.runtime import CudaKernel
for n in range(6):
    CudaKernel({SOURCE!r}, "scale<float>").compile(defines={{"OFFSET": n}})
"""
    processes = [subprocess.Popen([sys.executable, "-W", "error::UserWarning", "-c", script]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len({compiled(defines={"OFFSET": n}) for n in range(6)}) == len(list(cache.iterdir())) == 6
    assert not builds


def test_a_compile_error_shows_its_line():
    with pytest.raises(CompileError, match=r"kernel.cu\(5\): error: .*facter.*\n.*if \(i < count\) out\[i\]"):
        compiled(SOURCE.replace("* factor", "* facter"))


def test_a_wrong_name_is_explained():
    with pytest.raises(CompileError, match="no __global__ function of that name"):
        compiled(name="scael")


@pytest.mark.parametrize(
    ("grid", "args", "error", "message"),
    [
        (1, (torch.zeros(1), torch.zeros(1), 2.0), TypeError, "takes 4 arguments but got 3"),
        (
            1,
            (torch.zeros(1).half(), torch.zeros(1), 2.0, 1),
            TypeError,
            r"argument 1 .* float\* but the tensor is torch.float16",
        ),
        (1, (torch.zeros(1), 0, 2.0, 1), TypeError, "argument 2 .* is a pointer"),
        (1, (torch.zeros(1), torch.zeros(1), 2.0, 1.5), TypeError, "argument 4 .* is int but got float"),
        (1, (torch.zeros(1), torch.zeros(1), 2.0, 2**31), ValueError, "cannot hold 2147483648"),
        (1, (torch.zeros(1), torch.zeros(1, device="meta"), 2.0, 1), ValueError, "cpu and meta"),
        ((1, 65536), (torch.zeros(1), torch.zeros(1), 2.0, 1), ValueError, "grid is 65536 along axis 1"),
    ],
)
def test_arguments_are_checked_against_the_c_signature(grid, args, error, message):
    with compile_only(), pytest.raises(error, match=message):
        CudaKernel(SOURCE, "scale<float>").launch(grid, 32, *args, defines=DEFINES)


def test_cpu_tensors_are_refused():
    with pytest.raises(NoGpuError, match="they are on cpu"):
        CudaKernel(SOURCE, "scale<float>").launch(1, 32, torch.zeros(1), torch.zeros(1), 2, 1, defines=DEFINES)


@pytest.mark.gpu
def test_a_users_kernel_runs_with_converted_arguments():
    x = torch.arange(100, device="cuda").bfloat16()
    out = torch.zeros_like(x)
    kernel = CudaKernel(SOURCE, "scale<__nv_bfloat16>")
    kernel.launch(0, 64, x, out, 5, 100, defines=DEFINES)
    assert not out.any()
    kernel.launch(2, 64, x, out, 2, 100, defines=DEFINES, shared_bytes=64 * 1024)
    assert torch.equal(out, 2 * x + 1)


def forget_binaries(monkeypatch):
    monkeypatch.setattr(cuda_impl._KERNEL, "_binaries", {})
    monkeypatch.setattr(cuda_impl._KERNEL, "_functions", {})


def reduce_on(device):
    return lambda tokens: sk.sum_reduce(torch.ones(tokens, 3, 512, device=device), backend="cuda")


def test_warm_up_leaves_nothing_to_compile(cache, builds, monkeypatch):
    forget_binaries(monkeypatch)
    assert 2 <= len(warm_up(reduce_on("meta"), max_tokens=3000, arch="sm_80")) == len(builds)
    builds.clear()
    forget_binaries(monkeypatch)
    with compile_only("sm_80"):
        for tokens in [*range(1, 300), 2049, 3000]:
            reduce_on("meta")(tokens)
    assert not builds


@pytest.mark.gpu
def test_cached_and_fresh_kernels_give_equal_bits(cache, builds, monkeypatch):
    x, results = torch.randn(33, 8, 1024, device="cuda").bfloat16(), []
    for _ in range(2):
        forget_binaries(monkeypatch)
        results.append(sk.sum_reduce(x, scale=0.3, backend="cuda"))
    assert len(builds) == 1
    assert torch.equal(*results)


@pytest.mark.gpu
def test_a_warmed_up_process_compiles_neither_cuda_nor_triton(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    script = f"""
import pathlib, torch, serving_kernels as sk
def step(tokens, device="meta"):
    sk.sum_reduce(torch.ones(tokens, 8, 2048, dtype=torch.bfloat16, device=device))
    sk.topk_route(torch.ones(tokens, 128, device=device), 8)
def binaries():
    return {{p for p in pathlib.Path({str(tmp_path)!r}).rglob("*") if p.suffix in (".bin", ".cubin")}}
sk.runtime.warm_up(step, max_tokens=70)
before = binaries()
for tokens in range(1, 71):
    step(tokens, "cuda")
assert before and binaries() == before
"""
    python("-c", script)


@pytest.mark.parametrize("name", ["A", "C", "L", "T", "N", "value", "list"])
def test_any_macro_name_works(name):
    assert CudaKernel(f"__global__ void k(float* x) {{ x[0] = {name}; }}", "k").compile(defines={name: 4}).cubin


def test_the_two_zeros_are_different_macros():
    kernel = CudaKernel("__global__ void k(float* x) { x[0] = V; }", "k")
    assert kernel.compile(defines={"V": 0.0}) != kernel.compile(defines={"V": -0.0})


def test_options_that_give_no_machine_code_are_refused():
    with pytest.raises(CompileError, match="no machine code"):
        compiled(options=["-dlto"])

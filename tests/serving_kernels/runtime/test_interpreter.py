import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import JITFunction

from serving_kernels.runtime import compile_only, interpret
from tests.support import python


@triton.jit
def _double(values):
    return values + values


@triton.jit
def _summary(x, out, count, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    total = tl.zeros([BLOCK], tl.float32)
    for _ in range(count):
        total += _double(values)
    tl.store(out, tl.sum(values))
    tl.store(out + 1, values.argmax(0).to(tl.float32))
    tl.store(out + 2, total.max(0))
    tl.store(out + 3, tl.sum((values < -2).to(tl.float32)))


@triton.jit
def _copy(x, out, shift, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets + shift, tl.load(x + offsets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_helpers_methods_loops_and_half_precision(dtype):
    out = torch.zeros(4)
    with interpret():
        _summary[(1,)](torch.tensor([-3, -1, -7, -0.25], dtype=dtype), out, 3, BLOCK=4, num_warps=2)
    assert out.tolist() == [-11.25, 3, -1.5, 2]


def test_bf16_rounds_to_nearest_even_as_a_gpu_does():
    x = torch.randn(1024)
    x[:6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, float("inf"), float("nan"), 3.4e38, 1e-40])
    out = torch.empty(1024, dtype=torch.bfloat16)
    with interpret():
        _copy[(1,)](x, out, 0, 1024)
    torch.testing.assert_close(out, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_an_access_out_of_bounds_is_stopped_before_it_happens():
    buffer = torch.zeros(16)
    with (
        interpret(),
        pytest.raises(IndexError, match=r"program \(0, 0, 0\) of _copy stores element 8 of out, which spans 8"),
    ):
        _copy[(1,)](torch.ones(8), buffer[:8], 1, 8)
    assert not buffer.any()


def test_triton_is_left_as_it_was_even_after_an_error():
    def state():
        parts = (tl, tl.core, tl.math, tl.tensor, tl.dtype, JITFunction, libdevice, tl.extra.cuda, InterpreterBuilder)
        # A submodule that is first imported now joins its package's names.
        return [inspect.getmembers(part, lambda value: not inspect.ismodule(value)) for part in parts]

    before = state()
    with interpret(), pytest.raises(IndexError):
        _copy[(1,)](torch.ones(4), torch.ones(8), 0, 8)
    assert state() == before
    with compile_only("sm_80") as compiled:
        _summary[(1,)](torch.ones(8), torch.ones(4), 3, BLOCK=8)
    assert [(kernel.name, kernel.arch) for kernel in compiled] == [("_summary", "sm_80")]


def test_an_unknown_keyword_is_not_ignored():
    with interpret(), pytest.raises(TypeError, match="num_wraps"):
        _copy[(1,)](torch.ones(8), torch.ones(8), 0, 8, num_wraps=4)


def test_importing_the_kernels_loads_nothing_heavy():
    heavy = ("triton", "cuda.bindings", "xgrammar", "transformers", "pandas", "plotly", "workbench")
    script = f"""
import sys, torch
before = set(sys.modules)
import serving_kernels
print(set({heavy}) & set(sys.modules) - before)
"""
    assert python("-c", script).stdout.strip() == "set()"


@triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=[])
@triton.jit
def _scale(x, out, factor, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) * factor)


def test_an_autotuned_kernel_runs_its_first_config_and_floats_are_fp32():
    x, out = torch.tensor([60000, 3], dtype=torch.float16), torch.zeros(2)
    with interpret():
        _scale[(1,)](x, out, 2.5)
    assert out.tolist() == [150000, 7.5]
    assert "np" not in globals()


def test_the_innermost_architecture_counts():
    with compile_only("sm_90") as outer, compile_only("sm_80") as inner:
        _scale[(1,)](torch.ones(2), torch.ones(2), 2.5)
    assert (outer, [kernel.arch for kernel in inner]) == ([], ["sm_80"])


def test_a_grid_that_a_gpu_would_refuse_is_refused():
    with compile_only(), pytest.raises(ValueError, match="axes must be at most 65535"):
        _copy[(1, 70_000)](torch.ones(8), torch.ones(8), 0, 8)


def test_setting_triton_interpret_raises_with_advice(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="unset it and restart"), interpret():
        pass


@pytest.mark.parametrize("shift", [-(10**9), 8, 10**9])
def test_a_far_access_is_blamed_on_the_tensor_that_the_pointer_came_from(shift):
    memory = torch.zeros(12)
    with interpret(), pytest.raises(IndexError, match=r"\bout\b") as caught:
        _copy[(1,)](memory[5:9].clone(), memory[:4], shift, BLOCK=4)
    assert " x" not in str(caught.value).partition(", at line")[0]


def test_nothing_of_a_first_interpreted_launch_outlives_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "script.py").write_text("""
import torch, triton, triton.language as tl
from serving_kernels.runtime import compile_only, interpret

@triton.jit
def kernel(x, n):
    tl.store(x, tl.load(x) + min(n, 8))

with interpret():
    kernel[(1,)](torch.zeros(1), 3)
with compile_only("sm_90") as compiled:
    kernel[(1,)](torch.zeros(1), 3)
print(len(compiled))
""")
    assert python(tmp_path / "script.py").stdout == "1\n"


_THREE = tl.constexpr(3)


@triton.jit
def _with_a_global(out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, _THREE * i)
    tl.store(out + N + i, (_THREE << i) + (_THREE - i))
    tl.store(out + 2 * N + i, tl.where(i >= 0, N % _THREE + (1 << _THREE), 0))
    tl.store(out + 3 * N + i, tl.where(_THREE > i, N | _THREE, N ^ _THREE - 1))  # noqa: SIM300


def test_a_global_constant_works_on_either_side_of_an_operator():
    out = torch.zeros(4, 4, dtype=torch.int32)
    with interpret():
        _with_a_global[(1,)](out, 4)
    assert out.tolist() == [[0, 3, 6, 9], [6, 8, 13, 24], [9] * 4, [7, 7, 7, 6]]
    assert not hasattr(tl.constexpr, "__rmod__")
    with compile_only() as compiled:
        _with_a_global[(1,)](out.to("meta"), 4)
    assert len(compiled) == 1

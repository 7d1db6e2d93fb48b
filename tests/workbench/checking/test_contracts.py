"""Layouts, workspaces and limits: what is a mismatch, what is a note, and what an op can declare."""

import contextvars
import threading

import pytest
import torch
import triton
import triton.language as tl

import serving_kernels as sk
import workbench as wb
from serving_kernels.runtime.cuda import _nvrtc
from tests.support import ROW_SUM, run_cell


@triton.jit
def copy_kernel(x, out, x_stride, column_stride, out_stride):
    columns = tl.arange(0, 16)
    values = tl.load(x + tl.program_id(0) * x_stride + columns * column_stride)
    tl.store(out + tl.program_id(0) * out_stride + columns, values)


def copying(dtype=torch.float16, **options):
    def inputs():
        return {"x": torch.randn(4, 16).to(dtype), "out": torch.zeros(4, 16).to(dtype)}

    return wb.op(inputs=inputs, writes=["out"], name="copy", **options)(lambda x, out: out.copy_(x))


def dense(x, out, *, num_warps=1):
    copy_kernel[(4,)](x, out, 16, 1, 16, num_warps=num_warps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_an_ignored_row_stride_is_wrong_in_every_dtype(dtype):
    with pytest.raises(wb.Mismatch, match="contiguous=True") as caught:
        wb.check(copying(dtype).impl(dense))
    assert caught.value.variant == "padded rows"


def test_an_error_of_the_comparison_is_no_refusal():
    def compare(got, expected, inputs):
        if not got["out"].is_contiguous():
            raise ValueError("the comparison broke")

    with pytest.raises(ValueError, match="the comparison broke"):
        wb.check(copying(compare=compare).impl(lambda x, out: out.copy_(x), name="right"))


def test_a_contiguous_contract_holds_in_a_check_and_a_sweep(cache):
    assert wb.check(copying(contiguous=True).impl(dense))
    assert "2 configs, 0 rejected" in str(wb.sweep(copying(contiguous=True).impl(dense, num_warps=[1, 2])))
    with pytest.raises(wb.Mismatch):
        wb.check(copying(contiguous=["x"]).impl(dense))
    strided = copying(contiguous=["x"]).impl(lambda x, out: copy_kernel[(4,)](x, out, 16, 1, out.stride(0)), name="f")
    assert wb.check(strided)


@pytest.mark.parametrize("option", ["contiguous", "scratch"])
def test_a_name_that_is_no_argument_is_refused(option):
    with pytest.raises(ValueError, match=f"{option}.*'y'"):
        wb.check(copying(**{option: ["y"]}).impl(dense))


@pytest.mark.parametrize("is_used", [False, True])
def test_an_ignored_inner_stride_is_a_note(is_used):
    def launch(x, out):
        copy_kernel[(4,)](x, out, x.stride(0), x.stride(1) if is_used else 1, out.stride(0))

    report = wb.check(copying().impl(launch))
    assert report
    assert ("wrong or crashes on transposed inputs" in str(report)) != is_used
    assert "transposed" not in str(wb.check(copying(contiguous="rows").impl(launch)))


@triton.jit
def gather_kernel(table, ids, out, stride, WIDE: tl.constexpr):
    index, columns = tl.load(ids + tl.program_id(0)), tl.arange(0, 16)
    if WIDE:
        index = index.to(tl.int64)
    tl.store(out + tl.program_id(0) * 16 + columns, tl.load(table + index * stride + columns))


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_32_bit_offset_is_a_note(is_wide):
    def gather(table, ids):
        out = table.new_empty(len(ids), 16)
        gather_kernel[(len(ids),)](table, ids, out, table.stride(0), is_wide)
        return out

    report = wb.check(wb.adopt(gather, lambda table, ids: table[ids], torch.randn(9, 16), torch.tensor([3, 8]).int()))
    assert report
    assert ("address table, which overflows once that tensor passes 2^31" in str(report)) != is_wide


@pytest.mark.parametrize("writes", [[], ["workspace"]])
def test_a_workspace_is_not_compared_and_starts_as_garbage(writes):
    def inputs():
        return {"x": torch.randn(3, 40), "workspace": torch.zeros(3, 40)}

    op = wb.op(inputs=inputs, writes=writes, scratch=["workspace"], name="double")(lambda x, workspace: x * 2)
    assert wb.check(op.impl(lambda x, workspace: workspace.copy_(x) + x, name="right"))
    with pytest.raises(wb.Mismatch):
        wb.check(op.impl(lambda x, workspace: workspace.add_(x) + x, name="expects_zeros"))


@triton.jit
def staged_kernel(a, b, out, K, BLOCK: tl.constexpr):
    i, total = tl.arange(0, 128), tl.zeros([128, 128], tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        total = tl.dot(tl.load(a + i[:, None] * K + k), tl.load(b + k[:, None] * 128 + i), total)
    tl.store(out + i[:, None] * 128 + i, total)


def test_a_config_that_needs_too_much_shared_memory_is_rejected(cache):
    def inputs():
        return {"a": torch.randn(128, 256).half(), "b": torch.randn(256, 128).half()}

    @wb.op(inputs=inputs, contiguous=True)
    def product(a, b):
        return a @ b

    @product.impl(num_stages=[2, 8])
    def staged(a, b, *, num_stages=2):
        staged_kernel[(1,)](a, b, out := a.new_empty(128, 128), 256, 128, num_stages=num_stages)
        return out

    assert wb.check(staged)
    with pytest.raises(triton.OutOfResources, match=r"shared memory.*232448"):
        wb.check(staged, config={"num_stages": 8})
    assert "2 configs, 1 rejected" in str(wb.sweep(staged))


@pytest.mark.no_gpu
def test_a_report_says_what_ran_and_is_false_if_nothing_did():
    op = copying(contiguous=True)
    kernel = sk.runtime.CudaKernel("__global__ void copy(const void* x, void* out) {}", "copy")
    cuda = op.impl(lambda x, out: kernel.launch(1, 32, x, out), name="cuda")
    assert not wb.check(cuda)
    op.impl(dense)
    assert str(wb.check(op)).startswith("Check of copy (cuda, dense): no mismatch in dense; only compiled: cuda")


@triton.jit
def assembly_kernel(x, out):
    i = tl.arange(0, 64)
    moved = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x + i)], tl.float32, True, 1)
    tl.store(out + i, moved)


@pytest.mark.no_gpu
def test_inline_assembly_is_only_compiled_and_its_line_is_shown():
    report = wb.check(copying(torch.float32).impl(lambda x, out: assembly_kernel[(1,)](x, out), name="ptx"))
    assert not report
    assert [outcome.status for outcome in report.outcomes] == ["compiled"]
    assert "inline assembly, at line" in str(report)
    assert "moved = tl.inline_asm_elementwise" in str(report)


def test_a_triton_kernel_is_checked_without_nvrtc(monkeypatch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(_nvrtc, "compiler_version", missing)
    monkeypatch.setattr("workbench.common._machine.compiler_version", missing)
    assert wb.check(run_cell(ROW_SUM)["tiled"], isolate=False)


def test_an_allocator_that_cannot_be_pickled_does_not_stop_a_check():
    def check(lock):
        triton.set_allocator(lambda *_: lock)
        return wb.check(copying(contiguous=True).impl(dense))

    assert contextvars.copy_context().run(check, threading.Lock())


@pytest.mark.gpu
def test_the_worker_has_the_notebooks_allocator():
    source = """
        import contextvars, torch, triton, triton.language as tl, workbench as wb

        @triton.jit
        def kernel(x, out):
            source = tl.make_tensor_descriptor(x, [32, 32], [32, 1], [32, 32])
            tl.make_tensor_descriptor(out, [32, 32], [32, 1], [32, 32]).store([0, 0], source.load([0, 0]) * 2)

        def double(x):
            kernel[(1,)](x, out := torch.empty_like(x))
            return out

        def check():
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
            return wb.check(wb.adopt(double, lambda x: x * 2, torch.randn(32, 32), contiguous=True))

        report = contextvars.copy_context().run(check)
    """
    assert run_cell(source)["report"]

import dataclasses
import functools
import pickle

import pytest
import torch

import serving_kernels as sk
import workbench as wb
from serving_kernels import runtime
from tests.support import run_cell
from workbench.disassembly import assemble
from workbench.disassembly._sass import by_width
from workbench.views._code import highlighted

HELPER = """\
import triton
import triton.language as tl

@triton.jit
def total_of(values):
    return tl.sum(values, 0)
"""
KERNEL = """\
import torch
import workbench as wb

@triton.jit
def _row_sum(x, out, BLOCK: tl.constexpr):
    row = tl.program_id(0)  # <script>&
    values = tl.load(x + row * BLOCK + tl.arange(0, BLOCK))
    doubled = values + values
    total = total_of(doubled)
    tl.store(out + row, total)

def inputs(rows, offset=0):
    return dict(x=torch.randn(rows * 512 + offset)[offset:].view(rows, 512), out=torch.empty(rows))

@wb.op(inputs=inputs, writes=["out"], cases=wb.grid(rows=[4, 8]))
def row_sum(x, out):
    out.copy_(2 * x.sum(1))

@row_sum.impl(num_warps=[1, 4])
def tiled(x, out, *, num_warps=4):
    _row_sum[(len(x),)](x, out, 512, num_warps=num_warps)
"""
CUDA = """\
#include <cuda_bf16.h>
#include "lib/fetch.cuh"
__device__ __noinline__ float far(float x) { return x * x + 3; }
__global__ void unrelated(double* x) { x[0] = x[1]; }
#line 40 "naïve <b>.cu"
__global__ void __launch_bounds__(1024, 2) crowded(const float4* x, const unsigned char* bytes, __nv_bfloat16* y) {
  __shared__ float staged[128];
  float4 held[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) held[i] = fetch(x + i * 1024 + threadIdx.x);
  staged[threadIdx.x] = bytes[threadIdx.x];
  __syncthreads();
  float sum = staged[127 - threadIdx.x];
#pragma unroll
  for (int i = 0; i < 16; ++i) sum = (sum * held[i].x + held[i].y) * held[i].z + held[i].w;
  y[threadIdx.x] = __float2bfloat16(far(sum));
}
"""
FETCH = """\
__device__ inline float4 fetch(const float4* from) {
  return __ldcv(from);
}
"""


def cells():
    return run_cell(KERNEL, run_cell(HELPER))


def places(assembly, form, text):
    return [(line.file, line.number) for line in assembly.lines if any(text in each for each in getattr(line, form))]


@pytest.fixture(scope="module")
def tiled():
    return cells()["tiled"]


@pytest.fixture(scope="module")
def aligned(tiled):
    return wb.assembly(tiled, arch="sm_90")


@pytest.fixture(scope="module")
def crowded():
    kernel = runtime.CudaKernel(CUDA, "crowded", headers={"lib/fetch.cuh": FETCH})
    tensors = torch.empty(4), torch.empty(4, dtype=torch.uint8), torch.empty(4, dtype=torch.bfloat16)
    return wb.assembly(kernel.launch, 1, 128, *tensors, arch="sm_90")


def test_alignment_decides_the_width_of_loads_even_in_a_case_too_large_to_allocate(tiled, aligned):
    assert (aligned.loads, aligned.stores, aligned.spill_bytes, aligned.spill_loads) == ({16: 1}, {4: 1}, 0, {})
    assert (aligned.case, aligned.config) == ({"rows": 4, "offset": 0}, {"num_warps": 4})
    assert wb.assembly(tiled, rows=2**30, offset=1, arch="sm_90").loads == {4: 4}


def test_each_form_lands_on_its_line_and_library_code_on_its_caller(aligned):
    kernel, helper = "cell 1", "cell 2"
    for form, load, add in ("ir", "tt.load", 'tt.reduce"'), ("ptx", "ld.global", "shfl"), ("sass", "LDG", "SHFL"):
        assert places(aligned, form, load) == [(kernel, 7)]
        assert places(aligned, form, add) == [(helper, 6)]
    assert aligned.at(7).lines[0].text == KERNEL.splitlines()[6]
    assert sum(len(line.sass) for line in aligned.lines) == aligned.instructions
    assert "NOP" not in aligned.sass


def test_cells_that_are_run_again_are_not_confused_with_those_in_tritons_cache(aligned):
    again = wb.assembly(cells()["tiled"], arch="sm_90")
    assert again.lines == aligned.lines
    assert "cell_" not in again.ttir + again.ttgir + again.ptx + again.sass + again._repr_html_() + repr(again)


def test_cuda_follows_headers_and_line_directives(crowded):
    assert crowded.name == "crowded"
    assert places(crowded, "sass", "LDG.E.128") == places(crowded, "ptx", "ld.global.cv") == [("fetch.cuh", 2)]
    assert places(crowded, "sass", "LDG.E.U8") == [("naïve <b>.cu", 45)]
    assert places(crowded, "ptx", "cvt.rn.bf16") == [("naïve <b>.cu", 50)]
    assert ("kernel.cu", 3) in places(crowded, "sass", "FFMA")
    assert crowded.at(45).lines[0].text == "  staged[threadIdx.x] = bytes[threadIdx.x];"
    assert not any("unrelated" in line.text for line in crowded.lines)


def test_a_forced_spill_is_reported(crowded):
    assert (crowded.loads, crowded.stores, crowded.shared_bytes) == ({16: 16, 1: 1}, {2: 1}, 512)
    assert crowded.registers == 32  # all that 2048 threads on a multiprocessor can have
    assert crowded.spill_bytes >= 4 * (64 - 32)
    assert crowded.spill_loads
    assert crowded.spill_stores
    assert "uses local memory" in repr(crowded)
    assert "with spills" in repr(crowded).splitlines()[1]
    assert repr(crowded).splitlines()[-1].startswith("Compiled for sm_")


def test_widths_are_read_from_modifiers():
    sass = ["@!P0 LDG.E.LTC128B.64 R2, [R4.64]", "LDGSTS.E.BYPASS.128 [R1], [R2.64]", "LDG.E.S16 R0, [R2.64]"]
    sass += ["LDG.E.CONSTANT R0, [R2.64+0x128]", "LDGDEPBAR", "@!PT LDG.E RZ, [RZ]", "LDS.128 R4, [R0]"]
    assert by_width(sass, "LDG", "LDGSTS") == {16: 1, 8: 1, 4: 1, 2: 1}


def test_a_diff_names_the_lines_whose_opcodes_differ(tiled, aligned):
    diff = aligned.diff(wb.assembly(tiled, num_warps=1, arch="sm_90"))
    (load,) = [change for change in diff.changes if "tl.load" in change.text]
    assert (load.before["LDG.E.128"], load.after["LDG.E.128"]) == (1, 4)
    assert "after: tiled, num_warps=1" in repr(diff)
    assert repr(diff).splitlines()[1].startswith(f"Instructions go from {diff.before.kernels[0].instructions} to")
    assert repr(diff).splitlines()[-1].startswith("Both with arch=")
    assert "+3 LDG.E.128" in diff._repr_html_()

    def moved(line):
        sass = tuple(each.replace(" R", " R1") for each in line.sass)
        return dataclasses.replace(line, number=line.number + 1, sass=sass)

    edited = dataclasses.replace(aligned.kernels[0], lines=tuple(map(moved, aligned.lines)), sources={"cell 1": {}})
    assert aligned.diff(dataclasses.replace(aligned, kernels=(edited,))).changes == ()
    twice = dataclasses.replace(aligned, kernels=aligned.kernels * 2)
    assert "launched only after" in repr(aligned.diff(twice))


def test_views_escape_and_open_what_is_asked_for(aligned, crowded):
    html = aligned._repr_html_()
    assert repr(aligned).splitlines()[0] == "Assembly of tiled"
    assert "&lt;script&gt;&amp;" in html
    assert "<script" not in html
    assert "<details open" not in html
    assert "naïve &lt;b&gt;.cu" in crowded._repr_html_()
    excerpt = aligned.at("tl.load", forms="sass")
    assert excerpt._repr_html_().count("<details open") == 1
    assert excerpt.instructions == aligned.instructions
    for shown in repr(excerpt), excerpt._repr_html_():
        assert "LDG.E.128" in shown
        assert "ld.global" not in shown
        assert "tl.store" not in shown
    assert pickle.loads(pickle.dumps(aligned))._repr_html_() == html


def test_a_huge_kernel_is_cut_and_says_so(aligned):
    lines = tuple(dataclasses.replace(line, sass=line.sass * 1000) for line in aligned.lines)
    html = dataclasses.replace(aligned, kernels=(dataclasses.replace(aligned.kernels[0], lines=lines),))._repr_html_()
    assert len(html) < 40_000
    assert "Lists are cut at" in html


def test_highlighting_keeps_lines_apart():
    lines = highlighted(["", 'x = """<a>', 'b"""'], "python")
    assert lines[0] == ""
    assert "&lt;a&gt;</span>" in lines[1]
    assert lines[2].startswith("<span")
    assert len(lines) == 3


def test_a_built_in_op_gets_its_tuned_config_and_the_code_of_the_public_call():
    op, case = wb.ops["sum_reduce"], {"tokens": 16384, "hidden": 7168}
    x, out = (torch.empty(16384, *shape, dtype=torch.bfloat16, device="meta") for shape in ([8, 7168], [7168]))
    tuned = runtime.tuned_choice("sum_reduce", "sm_90", op.table_case(x, out, 1.0), backend="cuda").config
    assert tuned != op["cuda"].defaults
    result = assemble(op["cuda"], case, {}, "sm_90", dict)
    assert result.config == tuned
    assert result.loads.keys() == {16}
    assert result.kernels == wb.assembly(sk.sum_reduce, x, out=out, backend="cuda", arch="sm_90").kernels


def test_a_launcher_that_reads_values_gets_real_inputs_and_every_launch_is_shown():
    kernel = runtime.CudaKernel("__global__ void mark(long long* x) { *x = 1; }", "mark")
    inputs = functools.cache(lambda: {"times": torch.tensor([2])})
    op = wb.op(inputs=inputs, name="marks")(lambda times: None)

    @op.impl
    def repeated(times):
        for _ in range(times.item()):
            kernel.launch(1, 1, times)

    result = wb.assembly(op, arch="sm_80")
    assert [each.stores for each in result.kernels] == [{8: 1}, {8: 1}]
    assert "launches" in repr(result)
    with pytest.raises(AttributeError, match=r"\.kernels\[0\]\.registers"):
        result.registers  # noqa: B018


def test_a_launcher_sees_which_of_its_tensors_overlap():
    def inputs():
        x = torch.ones(8)
        return {"x": x, "tail": x[3:], "out": torch.ones(8)}

    seen = []
    op = wb.op(inputs=inputs, name="addresses")(lambda x, tail, out: None)
    impl = op.impl(lambda x, tail, out: seen.extend(t.data_ptr() - x.data_ptr() for t in (tail, out)))
    with pytest.raises(ValueError, match="launched no"):
        wb.assembly(impl)
    assert seen[0] == 12
    assert abs(seen[1]) >= 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: wb.assembly(wb.ops["sum_reduce"]), r"choose one: .*sum_reduce\['triton'\]"),
        (lambda _: wb.assembly(torch.relu, torch.ones(2)), "relu launched no Triton kernel"),
        (lambda tiled: wb.assembly(tiled.function.__globals__["_row_sum"]), "a function that launches kernels"),
        (lambda tiled: wb.assembly(tiled, arch="hopper"), "arch is 'hopper'"),
        (lambda tiled: wb.assembly(tiled, columns=3), "columns is not a parameter"),
        (lambda tiled: wb.assembly(tiled, config={"BLOCK": 3}), "config has BLOCK"),
        (lambda tiled: wb.assembly(tiled, num_warps=[1, 4]), "must be one value"),
        (lambda tiled: wb.assembly(tiled, num_warps=1, config={"num_warps": 4}), "given twice"),
    ],
)
def test_bad_arguments(tiled, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tiled)


def test_bad_excerpts(aligned):
    with pytest.raises(ValueError, match=r"matches 'tl\.dot'"):
        aligned.at("tl.dot")
    with pytest.raises(ValueError, match="forms is"):
        aligned.at(forms="llvm")


@pytest.mark.gpu
def test_the_figures_are_those_of_a_real_launch():
    namespace = cells()
    x, out = torch.randn(4, 512, device="cuda"), torch.empty(4, device="cuda")
    launched, shown = namespace["_row_sum"][(4,)](x, out, 512, num_warps=4), wb.assembly(namespace["tiled"])
    assert (shown.registers, shown.shared_bytes) == (launched.n_regs, launched.metadata.shared)

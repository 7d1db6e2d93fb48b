import pickle
import re
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import serving_kernels as sk
import workbench as wb
from tests.support import DEVICE, ROW_SUM, run_cell
from workbench.stepping import Layout, _recorder
from workbench.views._accesses import locate
from workbench.views._values import _heat_map


@pytest.fixture(scope="module")
def tiled():
    return run_cell(ROW_SUM)["tiled"]


@triton.jit
def copy(source, target, shift, N: tl.constexpr):
    places = tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(
        source + places + shift,
        places >= 0,
    )
    tl.store(target + places, values)


@triton.jit
def count_to(out, n):
    total = 0
    while total != n:
        total += 1
    tl.store(out, total)


def test_steps_follow_the_lines_of_a_cell_into_a_helper(tiled):
    trace = wb.trace(tiled, tokens=2, hidden=40, program=1)
    assert [(step.function, step.source.split()[0], step.calls) for step in trace.steps] == [
        ("kernel", "def", None),
        ("kernel", "columns", None),
        ("kernel", "inside", None),
        ("kernel", "row", None),
        ("kernel", "total", "add"),
        ("add", "def", None),
        ("add", "return", None),
        ("kernel", "total", None),
        ("kernel", "tl.store(out", None),
    ]
    assert all(step.source == ROW_SUM.splitlines()[step.line - 1].strip() for step in trace.steps)
    assert (trace.program, trace.grid, trace.fault, trace.cut) == ((1, 0, 0), (2, 1, 1), None, None)
    assert trace.steps[6].callers == ("kernel",)


def test_values_and_accesses_are_plain_data(tiled):
    x, out = torch.randn(2, 2, 40, device=DEVICE), torch.zeros(2, 40, device=DEVICE)
    trace = pickle.loads(pickle.dumps(wb.trace(tiled.function, x, out, program=1)))
    total = trace.at("total =").step
    assert (total.changed, total.dtypes["total"], total.values["BLOCK"]) == (("total",), "fp32", 64)
    assert total.values["total"][:40].tolist() == x[1].sum(0).tolist()
    assert (total.values["row"].tensor, total.values["row"].offsets[0]) == ("x", 80)
    assert "total" not in trace.steps[3].values
    made = [(a.kind, a.tensor, a.offsets[a.mask].tolist(), len(a.mask)) for s in trace.steps for a in s.accesses]
    assert made == [
        ("load", "x", list(range(80, 120)), 64),
        ("load", "x", list(range(120, 160)), 64),
        ("store", "out", list(range(40, 80)), 64),
    ]
    assert not out.any()


def test_a_kernel_from_a_file_has_one_step_for_a_statement_of_several_lines():
    source = torch.tensor([1.5, -0.25], dtype=torch.bfloat16)
    trace = wb.trace(copy[(1,)], source, torch.empty_like(source), 0, 2)
    (load,) = [step for step in trace.steps if "tl.load" in step.source]
    assert (len(trace.steps), load.last_line - load.line) == (4, 3)
    assert (load.values["values"].tolist(), load.dtypes["values"]) == ([1.5, -0.25], "bf16")


def test_the_first_program_to_leave_a_tensor_is_stopped_and_named():
    faulty = run_cell(ROW_SUM.replace("total, inside)", "total)"))["tiled"]
    trace = wb.trace(faulty, tokens=3, hidden=40)
    assert trace.fault.startswith(
        "out of bounds: program (2, 0, 0) of kernel stores element 120 of out, which spans 120, at line 29: tl.store("
    )
    assert trace.step.line == 29
    assert "stopped by a fault" in repr(trace).splitlines()[0]
    assert "stopped before it stores 64 of out, 24 outside it" in trace._repr_html_()
    assert wb.trace(faulty, tokens=3, hidden=40, program=0).fault is None


def test_a_pointer_may_not_reach_into_another_argument():
    def launch(source, target):
        copy[(1,)](source, target, (target.data_ptr() - source.data_ptr()) // 4, 4)

    assert "of source, which spans 4" in wb.trace(launch, torch.ones(4), torch.ones(4)).fault


def test_a_fault_that_depends_on_earlier_programs_is_found():
    @triton.jit
    def append(size, items):
        tl.store(items + tl.atomic_add(size, 1), 1.0)

    trace = wb.trace(append[(5,)], torch.zeros(1, dtype=torch.int32), torch.zeros(3))
    assert trace.program == (3, 0, 0)
    assert "stores element 3 of items" in trace.fault
    assert [access.kind for access in trace.step.accesses] == ["update", "store"]


def test_any_other_error_ends_the_trace_at_its_line():
    trace = wb.trace(copy[(1,)], torch.ones(3), torch.ones(3), 0, 3)
    assert "power of 2" in trace.fault
    assert "tl.arange" in trace.step.source


def test_a_long_trace_is_cut_and_says_so(monkeypatch):
    out, before = torch.zeros(1, dtype=torch.int32), sys.gettrace()
    assert wb.trace(count_to[(1,)], out, 3).step.values["total"] == 3
    endless = wb.trace(count_to[(1,)], out, -1, max_steps=50)
    assert len(endless.steps) == 50
    assert all("stops after 50 steps" in form for form in (repr(endless), endless._repr_html_()))
    monkeypatch.setattr(_recorder, "MAX_ELEMENTS", 100)
    assert "100 numbers" in wb.trace(copy[(1,)], torch.ones(64), torch.ones(64), 0, 64).cut
    assert sys.gettrace() is before


def test_a_later_launch_sees_what_the_earlier_ones_wrote():
    ids = torch.tensor([[2, 0], [1, 2]])
    first = wb.trace(sk.permute, torch.ones(2, 4), ids, 3, backend="triton")
    last = wb.trace(sk.permute, torch.ones(2, 4), ids, 3, backend="triton", launch="_copy_rows")
    assert (last.launches[0], last.launches[-1]) == (first.kernel, "_copy_rows")
    stored = [a.offsets[a.mask] for step in last.steps for a in step.accesses if a.kind == "store"]
    assert sorted(set(np.concatenate(stored) // 4)) == [0, 2]  # the rows of the first token's slots


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tokens": 2**20}, "too large to trace"),
        ({"program": 5}, r"the grid of kernel is \(1, 2, 1\)"),
        ({"program": -9}, r"program is \(-9, 0, 0\) but the grid"),
        ({"launch": 1}, r"the launches are: 0 \(kernel\)"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"width": 3}, "width is not a parameter"),
    ],
)
def test_bad_options_are_named(tiled, options, said):
    with pytest.raises(ValueError, match=said):
        wb.trace(tiled, **options)


def test_what_cannot_be_traced_is_explained():
    with pytest.raises(TypeError, match="needs its grid"):
        wb.trace(copy, torch.ones(2))
    with pytest.raises(ValueError, match="only Triton kernels"):
        wb.trace(wb.ops["sum_reduce"]["cuda"], tokens=1, hidden=8)
    with pytest.raises(ValueError, match="backend='triton'"):
        wb.trace(sk.sum_reduce, torch.ones(1, 2, 8))


@pytest.mark.parametrize("name", ["topk_postprocess", "sum_reduce", "apply_bitmask"])
def test_every_step_of_a_shipped_kernel_can_be_shown(name):
    trace = wb.trace(wb.ops[name], program=0)
    stepper = trace.widget()
    for position, step in enumerate(trace.steps):
        stepper.slider.value = position
        assert f"{step.function}, line {step.line}" in stepper.shown.value


def test_the_buttons_step_into_and_over_a_helper(tiled):
    stepper = wb.trace(tiled, BLOCK=32).at("row =").widget()
    visited = []
    for button in (stepper.over, stepper.back, stepper.over, stepper.into, stepper.into):
        button.click()
        visited.append(stepper.slider.value)
    assert visited == [7, 6, 7, 8, 8]


def test_a_display_has_a_live_and_a_static_form_and_escapes_the_source():
    trace = wb.trace(run_cell(ROW_SUM.replace("< hidden", "< hidden  # <script>"))["tiled"])
    assert list(trace._repr_mimebundle_()) == ["application/vnd.jupyter.widget-view+json"]
    for html in (trace._repr_html_(), trace.widget().shown.value):
        assert "&lt;script&gt;" in html
        assert "<script" not in html


@given(st.lists(st.integers(1, 4), max_size=3), st.integers(0, 2), st.randoms())
def test_pictures_place_each_element_of_any_layout(shape, padding, random):
    order = random.sample(range(len(shape)), len(shape))
    memory = torch.arange(int(np.prod([size + padding for size in shape])))
    view = memory.view([size + padding for size in shape])[tuple(map(slice, shape))].permute(order)
    offsets = np.arange(-2, len(memory) + 2)
    rows, columns, is_element = locate(Layout(tuple(view.shape), view.stride(), "int64"), offsets)
    matrix = view.reshape(-1, view.shape[-1] if shape else 1).numpy()
    assert sorted(offsets[is_element]) == sorted(matrix.ravel())
    assert (matrix[rows[is_element], columns[is_element]] == offsets[is_element]).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_are_shown_and_multiplied_as_numbers(dtype):
    @triton.jit
    def square(x):
        tile = tl.load(x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32))
        return tl.dot(tile, tile)

    values = wb.trace(square[(1,)], torch.full((32, 32), 1.5).to(dtype)).step.values
    assert (np.unique(values["tile"]), np.unique(values["return"])) == (1.5, 72)


def test_pointers_into_several_tensors_or_none_are_told_apart():
    @triton.jit
    def gather(first, second, table):
        places = tl.arange(0, 4)
        tl.load(tl.where(places < 3, first + places, second + places - 3))
        tl.load(tl.load(table).to(tl.pointer_type(tl.float32)))

    hidden = torch.ones(1)
    trace = wb.trace(gather[(1,)], torch.ones(3), torch.ones(1), torch.tensor([hidden.data_ptr()]))
    made = [(access.tensor, access.offsets.tolist()) for step in trace.steps for access in step.accesses]
    assert made == [("first", [0, 1, 2]), ("second", [0]), ("table", [0]), ("other memory", [hidden.data_ptr()])]
    assert "loads 1 of other memory" in trace._repr_html_()


def test_the_last_bytes_of_a_wide_access_and_a_neighbouring_view_are_out_of_bounds():
    @triton.jit
    def wide(x):
        tl.store(x.to(tl.pointer_type(tl.int64)) + tl.arange(0, 2), 0)

    assert "stores element 3 of x" in wb.trace(wide[(1,)], torch.zeros(3)).fault
    assert "loads element 4 of source" in wb.trace(copy[(1,)], *torch.zeros(8).chunk(2), 2, 4).fault


def test_a_later_program_that_never_ends_is_cut_and_an_earlier_one_is_noted():
    @triton.jit
    def spin(out):
        while tl.program_id(0) == 1:
            tl.store(out, 0.0)

    found, chosen = (wb.trace(spin[(3,)], torch.ones(1), program=program, max_steps=20) for program in (None, 2))
    assert (found.program, bool(found.cut)) == ((1, 0, 0), True)
    assert chosen.notes == ("The earlier program (1, 0, 0) did not run to its end.",)


def test_descriptors_and_libdevice_run_and_inline_assembly_says_that_it_cannot():
    @triton.jit
    def described(tiles):
        tile = tiles.load([0, 0])
        tile = libdevice.tanh(tile)
        tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tl.float32, True, 1)

    trace = wb.trace(lambda x: described[(1,)](TensorDescriptor.from_tensor(x, [2, 16])), torch.ones(4, 16))
    assert trace.at("load").step.accesses[0].offsets.size == 32
    assert "cannot run inline assembly" in trace.fault
    assert "inline_asm" in trace.step.source


def test_one_false_among_many_shows_in_a_heat_map():
    assert _heat_map((np.arange(256) != 77)[None]) != _heat_map(np.ones((1, 256), bool))


def test_the_last_programs_of_a_large_grid_are_tried_too():
    def launch(x, out):
        copy[(triton.cdiv(len(x), 128),)](x, out, 0, 128)

    ragged, whole = torch.zeros(100_000), torch.zeros(128 * 782)
    assert "program (781" in wb.trace(launch, ragged, ragged.clone()).fault
    assert "the first 128 and the last 128 of 782" in str(wb.trace(launch, whole, whole.clone()))
    assert wb.trace(launch, whole, whole.clone(), program=-1).program == (781, 0, 0)


@pytest.mark.parametrize(
    ("shift", "cells", "said"),
    [(1, 1, "element 8 is past its end"), (-3, 3, "3 elements, from -3 to -1, are before its start")],
)
def test_only_the_elements_out_of_bounds_are_drawn_as_the_fault(shift, cells, said):
    trace = wb.trace(copy[(1,)], torch.ones(8), torch.ones(8), shift, 8)
    html = trace._repr_html_()
    assert re.findall(r'width:(\d+)px;background:#e33"', html) == [str(16 * cells)]
    assert said in html
    assert said not in trace.at(0)._repr_html_()
    assert repr(trace).splitlines()[1] == trace.fault
    assert repr(trace).endswith("3 steps, in a grid of [1].")

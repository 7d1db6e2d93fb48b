"""The panel follows the code as its cells are edited and run again."""

import pytest
import safetensors.torch
import torch

from tests.support import ROW_SUM, run_cell, wait_until
from tests.workbench.panels.driving import column, rows, swept, tab, text_of, verdict

IMPORTS, OP, HELPER, KERNEL, LAUNCHER = ROW_SUM.replace("\n\n\n@wb.op", "\n@wb.op").split("\n\n\n")
TIMER = "def timer(run, config):\n    return config['BLOCK'] / SPEED\nSPEED = 8"


@pytest.fixture
def notebook():
    namespace = run_cell(IMPORTS)
    for cell in (OP, HELPER, KERNEL, LAUNCHER, TIMER):
        run_cell(cell, namespace)
    return namespace


def diff(panel, old=None, new=None):
    view = panel._view.diff
    view.old.label, view.new.label = old or view.old.label, new or view.new.label
    return text_of(view.children[-1].value)


@pytest.mark.parametrize(
    ("target", "cell", "before", "after"),
    [
        pytest.param("tiled", HELPER, "first + second", "first - second", id="helper"),
        pytest.param("row_sum", KERNEL, "total, inside", "total + 1, inside", id="kernel"),
        pytest.param("tiled", LAUNCHER, "x.shape[2], BLOCK)\n", "x.shape[2] - 1, BLOCK)\n", id="launcher"),
        pytest.param("tiled", OP, "x.sum(1)", "x.mean(1)", id="its op"),
        pytest.param("row_sum", OP, "x.sum(1)", "x.mean(1)", id="op"),
    ],
)
def test_an_edit_drops_all_that_was_known(tuner, tables, notebook, target, cell, before, after):
    panel = swept(tuner(notebook[target], timer=notebook["timer"], tokens=1, BLOCK=[64, 32]))
    assert (verdict(panel), list(column(panel, 1).values())) == ("No mismatch", ["★ 4.00", "8.00"])

    old = panel.reading
    run_cell(cell.replace(before, after), notebook)
    panel.buttons["export"].click()
    assert not tables.exists()
    assert panel.reading.assembly is not old.assembly
    assert (panel.reading.report, panel.sweep, rows(panel)) == (None, None, {})
    assert (verdict(panel), panel.buttons["export"].disabled) == ("Rejected", True)
    assert "The code has changed" in repr(panel)
    assert after.strip() in diff(panel)

    run_cell(cell, notebook)
    assert (verdict(panel), list(column(panel, 1).values())) == ("No mismatch", ["★ 4.00", "8.00"])
    assert [line in tab(panel, "History") for line in ("v3 (as v1)", "Rejected", "No mismatch")] == [True] * 3
    assert diff(panel, "v1", "v3") == "The two are the same."


@pytest.mark.no_gpu
def test_each_version_keeps_its_time_and_constants_are_in_the_diff(tuner, notebook):
    panel = tuner(notebook["tiled"], timer=notebook["timer"]).wait(120)
    run_cell("SPEED = 16", notebook)
    assert "4.00 us\nVersion 1 took 8.00 us." in repr(panel.wait(120))
    assert [version.result_at(panel._state.selection).us for version in panel._state.versions] == [8, 4]

    run_cell("import triton.language as tl\nSHIFT = tl.constexpr(0)", notebook)
    run_cell(HELPER.replace("+ second", "+ second + SHIFT"), notebook)
    assert verdict(panel) == "No mismatch"
    run_cell("SHIFT = tl.constexpr(1)", notebook)
    assert verdict(panel) == "Rejected"
    assert "-SHIFT = 0 +SHIFT = 1" in diff(panel)


def test_a_new_comment_is_checked_again_but_is_no_new_version(tuner, notebook):
    panel = swept(tuner(notebook["tiled"], timer=notebook["timer"], tokens=1))
    sweep, reading = panel.sweep, panel.reading
    run_cell("unrelated = 1", notebook)
    assert panel.wait(120).reading is reading
    run_cell(HELPER.replace("+ second", "+ second  # the sum"), notebook)
    assert panel.wait(120).reading is not reading
    assert (panel.sweep is sweep, len(panel._state.versions)) == (True, 1)


def test_the_lists_follow_the_declarations_and_keep_their_choices(tuner, notebook):
    panel = tuner(notebook["row_sum"])
    panel.controls["tokens"].value, panel.controls["BLOCK"].value = 3, 32
    run_cell(LAUNCHER.replace("128]", "256]"), notebook)
    run_cell(LAUNCHER.replace("def tiled", "def second"), notebook)
    assert [name for name, _ in panel.controls["impl"].options] == ["tiled", "second"]
    assert [name for name, _ in panel.controls["BLOCK"].options][1:] == ["32", "64", "256"]
    assert (panel.wait(120).reading.case["tokens"], panel.reading.config) == (3, {"BLOCK": 32})


def test_an_edit_that_no_longer_fits_the_arguments_is_an_error_until_it_is_undone(tuner, notebook):
    panel = swept(tuner(notebook["tiled"], timer=notebook["timer"], tokens=1, BLOCK=[64]))
    run_cell(LAUNCHER.replace("BLOCK", "WIDTH"), notebook)
    assert "BLOCK is not a parameter" in panel.wait(120).reading.error
    assert (rows(panel), panel.buttons["start"].disabled, panel.buttons["export"].disabled) == ({}, True, True)
    run_cell(LAUNCHER, notebook)
    assert verdict(panel) == "No mismatch"


def test_an_edit_stops_the_sweep_of_the_old_code(tuner, notebook):
    run_cell(
        "import time\ndef timer(run, config):\n    time.sleep(600 * (config['BLOCK'] != 64))\n    return 1", notebook
    )
    panel = tuner(notebook["tiled"], timer=notebook["timer"], tokens=1, timeout=600)
    panel.buttons["start"].click()
    wait_until(lambda: "1 of 3" in repr(panel))
    run_cell(HELPER.replace("first + second", "second + first"), notebook)
    assert "Sweep not started" in repr(panel.wait(120))


def test_an_adopted_launcher_is_followed_and_a_forgotten_cell_is_named(tuner, notebook):
    launcher = "def doubled(x):\n    return 2 * x"
    adopt = "mine = wb.adopt(doubled, lambda x: x + x, torch.ones(4))"
    panel = tuner(run_cell(f"{launcher}\n{adopt}", notebook)["mine"])
    assert verdict(panel) == "No mismatch"
    run_cell(launcher.replace("2", "3"), notebook)
    assert "The old doubled is still in use" in repr(panel)
    run_cell(adopt, notebook)
    assert (verdict(panel), "still in use" in repr(panel)) == ("Rejected", False)


def test_an_edit_of_a_cuda_kernel_changes_the_assembly(tuner, notebook):
    cell = """
    from serving_kernels.runtime import CudaKernel
    fill = CudaKernel('__global__ void fill(float* out) { out[threadIdx.x] = out[0] + 3; }', 'fill')
    """
    launcher = "@row_sum.impl\ndef filled(x, out):\n    fill.launch(1, 32, out)"
    panel = tuner(run_cell(launcher, run_cell(cell, notebook))["filled"]).wait(120)
    assert "FADD" in tab(panel, "Assembly")
    assert "FMUL" not in tab(panel, "Assembly")
    run_cell(cell.replace("+ 3", "* 3"), notebook)
    assert "FMUL" in tab(panel.wait(120), "Assembly")
    assert "out[0] * 3" in diff(panel)


@pytest.mark.gpu
def test_on_a_gpu_each_edit_is_checked_and_timed_and_then_swept(tuner, tables, notebook):
    run_cell(LAUNCHER.replace("def tiled", "def second"), notebook)
    run_cell("@row_sum.impl(unused=[0])\ndef wrong(x, out, unused=0):\n    out.zero_()", notebook)
    panel = tuner(notebook["row_sum"], peers=True, tokens=3).wait(600)
    first = panel.reading.bench
    assert set(first.frame.impl) == {"tiled", "second", "torch eager", "torch.compile"}
    assert all(said in repr(panel) for said in ("No mismatch", "best peer", "floor", "Best so far"))

    run_cell(HELPER.replace("first + second", "first - second"), notebook)
    assert (verdict(panel), panel.reading.bench) == ("Rejected", None)
    run_cell(HELPER.replace("first + second", "second + first"), notebook)
    assert panel.wait(600).reading.bench.entrants[0].source != first.entrants[0].source
    assert "Version 1 took" in repr(panel)

    assert swept(panel).sweep.machine.card == torch.cuda.get_device_name()
    assert sum("★" in text for text in column(panel, 3).values()) == 1
    assert column(panel, 3)["wrong(unused=0)"] == "rejected"
    panel.buttons["export"].click()
    assert (tables / "row_sum" / f"{first.machine.arch}.json").is_file()


def test_recorded_calls_stay_the_cases_through_an_edit(tuner, notebook, tmp_path):
    safetensors.torch.save_file({"x": torch.ones(5, 2, 96)}, tmp_path / "run.safetensors")
    panel = tuner(notebook["tiled"], tensors=tmp_path / "run.safetensors")
    assert (verdict(panel), panel.reading.case["tokens"]) == ("No mismatch", 5)
    run_cell(LAUNCHER.replace("len(x),", "min(3, len(x)),"), notebook)
    assert (verdict(panel), panel.reading.case["tokens"]) == ("Rejected", 5)

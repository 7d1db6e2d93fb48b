"""The panel, driven through its widgets."""

import json
import time

import pytest
import torch
from plotly.callbacks import Points

import workbench as wb
from serving_kernels.runtime import tuned_choice
from tests.support import ROW_SUM, run_cell, wait_until
from tests.workbench.tuning.fakes import doubling, looked_up


@pytest.fixture
def tuner(tmp_path):
    panels = []

    def make(*targets, **options):
        panels.append(wb.tuner(*targets, **{"store": tmp_path / "store.jsonl", "peers": False} | options))
        return panels[-1]

    yield make
    for panel in panels:
        panel.buttons["stop"].click()
        panel.wait(120)


def cells(panel):
    heat = panel._sweep_panel.figure.data[0]
    return {(x, y): text for y, row in zip(heat.y, heat.text, strict=True) for x, text in zip(heat.x, row, strict=True)}


def click(panel, column, row):
    panel._sweep_panel.figure.data[0]._dispatch_on_click(Points(xs=[column], ys=[row]), None)


def swept(panel):
    panel.buttons["start"].click()
    return panel.wait(300)


def test_a_changed_control_is_checked_and_errors_are_escaped(tuner):
    panel = tuner(doubling(["<b>fine</b>", "stops short", "aborts"], sizes=[1, 8])).wait(120)
    assert (panel.reading.error, panel.reading.report.passed) == ("", 1)
    assert "&lt;b&gt;fine" in panel._repr_html_()
    assert "<b>fine" not in panel._repr_html_() + panel._verdict.value

    panel.controls["n"].value, panel.controls["dtype"].label, panel.controls["mode"].value = 4, "float16", "stops short"
    assert panel.wait(120).reading.case == {"n": 4, "dtype": torch.float16}
    assert "out[0, 64]" in panel.reading.error
    assert (panel.reading.bench, repr(panel).splitlines()[:2]) == (None, ["Tuner of double", "Rejected"])

    panel.controls["mode"].value = "aborts"
    assert "SIGABRT" in panel.wait(120).reading.error


def test_a_sweep_fills_the_map_groups_rejections_and_exports_its_winner(tuner, tables):
    times = {"usual": 10.0, "quick": {1: 5.0, 2: 20.0}}
    panel = tuner(doubling([*times, "stops short", "writes nothing", "raises"], sizes=[1, 2]), timer=looked_up(times))
    assert panel.buttons["export"].disabled
    shown = cells(swept(panel))
    assert [shown[f"n={size}", "mode=quick"] for size in "12"] == ["<b>5.00 ★</b>", "20.00"]
    assert shown["n=2", "mode=raises"] == "rejected"
    assert all(said in panel._sweep_panel.outcome.value for said in ("wrong: 2 configs", "error: 1 config", "no luck"))

    panel.buttons["export"].click()
    assert tuned_choice("double", panel.sweep.machine.arch, {"n": 1, "dtype": "float32"}).config == {"mode": "quick"}
    (taken := tables / "notes.json").write_text("mine")
    panel._sweep_panel.path.value = str(taken)
    panel.buttons["export"].click()
    assert "Nothing was written" in panel._sweep_panel.exported.value
    assert taken.read_text() == "mine"


def test_stop_ends_even_a_hung_config_and_resume_keeps_what_was_done(tuner, tmp_path):
    go_file = tmp_path / "go_file"

    def timer(run, config):
        while config["mode"] == "second" and not go_file.exists():
            time.sleep(0.02)
        return 3.0

    panel = tuner(doubling(["first", "second"]), timer=timer, timeout=600).wait(120)
    panel.buttons["start"].click()
    wait_until(lambda: "1 of 2 trials" in repr(panel))
    panel.buttons["stop"].click()
    assert "Sweep stopped: 1 of 2" in repr(panel.wait(60))
    assert (panel.buttons["start"].description, panel.sweep) == ("Resume sweep", None)
    assert cells(panel) == {("n=1", "mode=first"): "3.00", ("n=1", "mode=second"): ""}

    go_file.touch()
    assert (swept(panel).sweep.reused, panel.sweep.rejected) == (1, [])


def test_a_sweep_in_which_nothing_is_right_says_so(tuner):
    panel = swept(tuner(doubling(["raises", "stops short"])))
    assert "Sweep failed\nall 2 configs of double were rejected" in repr(panel)
    assert panel.buttons["export"].disabled


def test_a_click_chooses_the_cell_and_opens_its_assembly(tuner):
    panel = swept(tuner(run_cell(ROW_SUM)["tiled"], BLOCK=[64, 32]))
    assert set(cells(panel).values()) == {"right"} or torch.cuda.is_available()
    click(panel, "tokens=3", "BLOCK=32")
    assembly = panel.wait(120).reading.assembly
    assert (assembly.case["tokens"], assembly.config, panel._accordion.selected_index) == (3, {"BLOCK": 32}, 0)
    assert "LDG" in panel._assembly.value


def test_a_model_sets_the_shapes_of_the_case(tuner):
    panel = tuner(wb.ops["sum_reduce"]["cuda"], model="mixtral", tokens=2)
    assert {"tokens": 2, "hidden": 4096, "top_k": 2}.items() <= panel.reading.case.items()
    panel.controls["model"].label = "gpt-oss-120b"
    assert {"hidden": 2880, "top_k": 4}.items() <= panel.wait(120).reading.assembly.case.items()
    assert ("No mismatch" in repr(panel)) == torch.cuda.is_available()  # without one, CUDA is only compiled


def test_a_keyword_beats_the_model_and_a_parameter_may_have_any_name(tuner):
    op = wb.op(
        inputs=lambda case, hidden=8: {"x": torch.ones(case, hidden)}, cases=wb.grid(case=[1, 2**20]), name="same"
    )(lambda x: x + 0)
    panel = tuner(op.impl(lambda x, impl=1: x * impl, name="times", impl=[1, 2]), model="mixtral", hidden=1)
    panel.controls["case"].value = 2**20
    assert panel.wait(120).reading.case == {"case": 2**20, "hidden": 1}
    assert ("Not run: too large" in repr(panel)) != torch.cuda.is_available()


@pytest.mark.no_gpu
def test_without_a_gpu_only_a_recording_of_this_source_is_shown(tuner, tmp_path, monkeypatch):
    moody, path = doubling(["usual", "quick"]), tmp_path / "recorded" / "sweep.json"
    wb.sweep(moody, timer=looked_up({"usual": 10.0, "quick": 5.0}), store=tmp_path / "other").save(path)
    document = json.loads(path.read_text())
    document["results"][0]["machine"]["card"] = "Some GPU"
    path.write_text(json.dumps(document))
    monkeypatch.chdir(tmp_path)

    panel = tuner(moody).wait(120)
    assert "In a sweep recorded on Some GPU" in repr(panel)
    assert "Microseconds recorded on Some GPU" in panel._sweep_panel.status.value
    assert cells(swept(panel))["n=1", "mode=usual"] == "10.00, right"

    edited = tuner(doubling(["another", "quick"])).wait(120)
    assert (cells(edited), "Some GPU" in repr(edited)) == ({}, False)


def test_the_background_leaves_the_notebooks_random_numbers_alone(tuner):
    panel, generator = tuner(doubling(["usual", "other"])), torch.Generator().manual_seed(5)
    torch.manual_seed(5)
    panel.buttons["start"].click()
    while panel.sweep is None and "failed" not in repr(panel):
        assert torch.rand(1) == torch.rand(1, generator=generator)
        time.sleep(0.002)
    assert panel.sweep.trials


@pytest.mark.gpu
def test_live_timing_beside_the_incumbent_the_peers_and_the_floor(tuner, tables):
    narrow = {"hidden": 7168, "tokens": [1, 256], "THREADS": [32, 128], "PACKS": [1], "PDL": [True]}
    panel = tuner(wb.ops["sum_reduce"]["cuda"], peers=True, **narrow)
    panel.controls["tokens"].value, panel.controls["THREADS"].value = 256, 32
    bench = panel.wait(300).reading.bench
    rows = bench.frame.set_index("impl")
    assert {"cuda", "chosen", "torch eager", "torch.compile"} <= set(rows.index)
    assert (bench.recorded, set(rows.tokens), panel.reading.config["THREADS"]) == (False, {256}, 32)
    assert (rows.us > 0).all()
    assert all(said in panel._verdict.value for said in ("Against it the chosen", "floor us", "Measured on NVIDIA"))

    panel.buttons["start"].click()
    wait_until(lambda: any(cells(panel).values()))
    panel.buttons["stop"].click()
    assert "Sweep stopped" in repr(panel.wait(60))
    panel.buttons["start"].click()
    panel.controls["THREADS"].value = 128  # gets the GPU between two trials
    assert panel.wait(300).sweep.reused >= 1
    assert panel.reading.bench.timings
    assert sum("★" in text for text in cells(panel).values()) == 2
    panel.buttons["export"].click()
    assert (tables / "sum_reduce" / f"{bench.machine.arch}.json").is_file()

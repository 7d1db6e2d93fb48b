"""The panel, driven through its widgets."""

import json
import re
import time

import pytest
import torch

import workbench as wb
from serving_kernels.runtime import tuned_choice
from tests.support import ROW_SUM, run_cell, wait_until
from tests.workbench.panels.driving import click, column, rows, swept, tab, text_of, verdict
from tests.workbench.tuning.fakes import doubling, looked_up
from workbench.views import Page


def gated(gate, mode):
    """A timer that hangs on one mode until the file `gate` exists."""

    def timer(run, config):
        while config["mode"] == mode and not gate.exists():
            time.sleep(0.02)
        return 3.0

    return timer


def test_a_changed_control_is_checked_and_errors_are_escaped(tuner):
    panel = tuner(doubling(["<b>fine</b>", "stops short", "aborts"], sizes=[1, 8])).wait(120)
    assert (panel.reading.error, panel.reading.report.passed) == ("", 1)
    assert "&lt;b&gt;fine" in panel._repr_html_()

    panel.controls["n"].value, panel.controls["dtype"].label, panel.controls["mode"].value = 4, "float16", "stops short"
    assert panel.wait(120).reading.case == {"n": 4, "dtype": torch.float16}
    assert "out[0, 64]" in panel.reading.error
    assert (panel.reading.bench, repr(panel).splitlines()[:2]) == (None, ["Tuner of double", "Rejected"])

    panel.controls["mode"].value = "aborts"
    assert "SIGABRT" in panel.wait(120).reading.error
    panel.controls["mode"].value = "<b>fine</b>"
    view = swept(panel)._view
    assert "<b>fine" not in "".join(html.value for html in [view.tiles, *view.panes.values()]) + panel._repr_html_()


def test_a_sweep_fills_the_map_groups_rejections_and_exports_its_winner(tuner, tables):
    times = {"usual": 10.0, "quick": {1: 5.0, 2: 20.0}}
    panel = tuner(doubling([*times, "stops short", "writes nothing", "raises"], sizes=[1, 2]), timer=looked_up(times))
    assert panel.buttons["export"].disabled
    assert list(column(swept(panel), 1).values()) == ["★ 5.00", "10.00", *["rejected"] * 3]
    assert column(panel, 2)["moody(mode=quick)"] == "20.00"
    assert all(said in tab(panel, "Rejected") for said in ("wrong: 2 configs", "error: 1 config", "no luck"))

    panel.buttons["export"].click()
    assert tuned_choice("double", panel.sweep.machine.arch, {"n": 1, "dtype": "float32"}).config == {"mode": "quick"}
    (taken := tables / "notes.json").write_text("mine")
    panel._view.path.value = str(taken)
    panel.buttons["export"].click()
    assert ("The table was not written" in repr(panel), taken.read_text()) == (True, "mine")


def test_messages_go_with_their_subject(tuner, tables):
    panel = swept(tuner(doubling(["usual"], sizes=[1, 4]), timer=lambda run, config: 1.0))
    panel.buttons["export"].click()
    assert "Sweep finished\nWrote the table" in repr(panel)
    panel.controls["n"].value = 2
    assert "It did not cover this size." in repr(panel)
    panel.controls["dtype"].label = "float16"
    assert repr(panel).endswith("Sweep not started")
    panel.controls["dtype"].label = "float32"
    assert repr(swept(panel)).endswith("Sweep finished")


def test_stop_ends_even_a_hung_sweep_and_resume_keeps_what_was_done(tuner, tmp_path):
    moody = doubling(["first", "second"], sizes=[1, 2, 3])
    panel = tuner(moody, timer=gated(tmp_path / "gate", "second"), timeout=600).wait(120)
    panel.buttons["start"].click()
    wait_until(lambda: "Sweep running: 1 of 6 trials" in text_of(panel._view.status.value))
    panel.buttons["stop"].click()
    assert "Sweep stopped: 1 of 6" in repr(panel.wait(60))
    assert (panel.buttons["start"].description, panel.sweep) == ("Resume sweep", None)
    assert list(column(panel, 1).values()) == ["★ 3.00", "·"]

    (tmp_path / "gate").touch()
    assert (swept(panel).sweep.reused, panel.sweep.rejected) == (1, [])


def test_a_chosen_config_that_hangs_gives_way_to_stop_and_to_another_choice(tuner, tmp_path):
    @doubling(["usual"]).op.impl(hangs=[False, True])
    def hanging(x, out, *, hangs=False):
        if hangs:
            (tmp_path / "hung").touch()
            time.sleep(600)
        out.copy_(2 * x)

    panel = tuner(hanging, timeout=600)
    panel.controls["hangs"].value = True
    wait_until((tmp_path / "hung").exists)
    assert not panel.buttons["stop"].disabled
    panel.buttons["stop"].click()
    assert (verdict(panel), panel.buttons["stop"].disabled) == ("Stopped before the check ended", True)

    (tmp_path / "hung").unlink()
    panel._output._receive(None, {"action": "again"}, [])
    wait_until((tmp_path / "hung").exists)
    panel.controls["hangs"].value = False
    assert verdict(panel) == "No mismatch"


def test_a_cell_takes_the_gpu_from_a_reading_that_hangs(tuner, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.panels._reader._uses_gpu", lambda: True)

    @doubling(["usual"]).op.impl
    def hangs_once(x, out):
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(600)
        out.copy_(2 * x)

    panel = tuner(hangs_once, timeout=600)
    wait_until((tmp_path / "hung").exists)
    panel._state.pause()  # as before every cell
    assert wb.check(hangs_once)
    assert verdict(panel) == "No mismatch"


def test_a_second_panel_with_the_same_arguments_stops_the_first_sweep(tuner, tmp_path):
    moody, timer = doubling(["first", "second"]), gated(tmp_path / "gate", "second")
    first = tuner(moody, timer=timer, timeout=600)
    first.buttons["start"].click()
    wait_until(lambda: "1 of 2" in repr(first))
    tuner(moody, timer=timer, timeout=600)
    assert "Sweep stopped" in repr(first.wait(60))


def test_a_sweep_in_which_nothing_is_right_says_so(tuner):
    panel = swept(tuner(doubling(["raises", "stops short"])))
    assert "Sweep failed\nall 2 configs of double were rejected" in repr(panel)
    assert panel.buttons["export"].disabled


def test_a_config_that_fails_on_another_layout_or_size_is_never_called_right(tuner):
    times = {"usual": 5.0, "ignores strides": 9.0, "fails at 7": 1.0}
    panel = swept(tuner(doubling(list(times), sizes=[2, 7]), timer=looked_up(times)))
    assert verdict(click(panel, "choose", row="moody(mode=fails at 7)", size=2)) == "Rejected"
    assert ("at n=7" in panel.reading.error, panel.reading.bench, panel.reading.timer_us) == (True, None, None)

    # It is too slow for the sweep to give it the full check.
    assert column(panel, 2)["moody(mode=ignores strides)"] == "9.00"
    assert verdict(click(panel, "choose", row="moody(mode=ignores strides)", size=2)) == "Rejected"
    assert "padded rows" in panel.reading.error
    assert column(panel, 7)["moody(mode=ignores strides)"] == "rejected"


def test_a_winner_that_fails_at_a_size_that_was_not_swept_is_not_exported(tuner):
    times = {"usual": 5.0, "fails at 7": 1.0}
    panel = swept(tuner(doubling(list(times), sizes=[2]), timer=looked_up(times)))
    assert not panel.buttons["export"].disabled
    click(panel, "choose", row="moody(mode=fails at 7)", size=7)
    assert (panel.buttons["export"].disabled, "A winner has since failed" in repr(panel)) == (True, True)


def test_the_best_config_is_over_all_implementations(tuner, tables):
    op = doubling(["usual", "quick"]).op

    @op.impl(mode=["fair", "fastest"])
    def other(x, out, *, mode="fair"):
        out.copy_(x + x)

    panel = swept(tuner(op, timer=looked_up({"usual": 19.0, "quick": 12.0, "fair": 15.0, "fastest": 8.0})))
    assert "Best so far: other, 8.00 us\nmode=fastest" in repr(panel)
    assert [cells["mode"] for cells in rows(panel).values()] == ["fastest", "quick", "fair", "usual"]
    assert {trial.impl for trial in panel.sweep.trials} == {"moody"}

    click(panel, "best")
    assert (panel.controls["impl"].label, panel.reading.config) == ("other", {"mode": "fastest"})
    assert 'data-row="other(mode=fastest)" class="wb-chosen"' in panel._view.panes["Map"].value
    panel.buttons["export"].click()
    table = json.loads(next(tables.rglob("*.json")).read_text())
    assert {entry["config"]["mode"] for entry in table["entries"]} == {"quick", "fastest"}


def test_a_click_chooses_the_cell_and_shows_its_assembly(tuner):
    panel = swept(tuner(run_cell(ROW_SUM)["tiled"], BLOCK=[64, 32]))
    assert set(column(panel, 1).values()) == {"right"} or torch.cuda.is_available()
    assembly = click(panel, "choose", row="tiled(BLOCK=32)", size=3).reading.assembly
    assert (assembly.case["tokens"], assembly.config) == (3, {"BLOCK": 32})
    assert "LDG" in tab(panel, "Assembly")


def test_a_profile_is_taken_on_a_click_and_goes_with_its_config(tuner, monkeypatch):
    calls = []

    class Profile:
        def _repr_html_(self):
            return Page("Bound by memory").html()

    def run_profile(impl, case, config):
        calls.append(config)
        if config["mode"] == "other":
            raise OSError("Install Nsight Compute.")
        return Profile()

    monkeypatch.setattr("workbench.panels._reader.run_profile", run_profile)
    panel = tuner(doubling(["usual", "other"])).wait(120)
    assert calls == []
    panel._view.show_tab("Profile")
    assert tab(panel.wait(120), "Profile") == "Bound by memory"
    panel.controls["mode"].value = "other"
    assert "Bound by memory" not in tab(panel.wait(120), "Profile")
    panel._view.profile.click()
    assert tab(panel.wait(120), "Profile") == "Install Nsight Compute."
    assert calls == [{"mode": "usual"}, {"mode": "other"}]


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
    assert click(swept(panel), "choose", row="times(impl=2)", size=1).reading.config == {"impl": 2}


@pytest.mark.no_gpu
def test_without_a_gpu_only_a_recording_of_this_source_is_shown(tuner, tmp_path, monkeypatch):
    moody, path = doubling(["usual", "quick"]), tmp_path / "recorded" / "sweep.json"
    wb.sweep(moody, timer=looked_up({"usual": 10.0, "quick": 5.0}), store=tmp_path / "other").save(path)
    document = json.loads(path.read_text())
    document["results"][0]["machine"]["card"] = "Some GPU"
    path.write_text(json.dumps(document))
    monkeypatch.chdir(tmp_path)

    panel = tuner(moody).wait(120)
    assert "10.00 us\nRecorded on Some GPU.\nNo peers were recorded" in repr(panel)
    assert "Best so far: moody, 5.00 us" in repr(panel)
    assert "Map: Recorded by a custom timer, on Some GPU" in tab(panel, "Provenance")
    assert list(column(swept(panel), 1).values()) == ["★ 5.00", "10.00"]

    edited = tuner(doubling(["another", "quick"])).wait(120)
    assert (rows(edited), "Some GPU" in repr(edited)) == ({}, False)


@pytest.mark.no_gpu
def test_a_recorded_time_is_shown_against_the_best_peer_and_the_floor(tuner):
    panel = tuner(wb.ops["sum_reduce"]["cuda"], peers=True).wait(120)
    frame = panel.reading.bench.frame
    own, peer = frame[frame.impl == "cuda"].iloc[0], frame[frame.peer].sort_values("us").iloc[0]
    assert f"this config {own.us:.2f} us, {peer.impl} {peer.us:.2f} us, floor {own.floor_us:.2f} us" in repr(panel)
    assert f"Time: Recorded {panel.reading.bench.method}" in tab(panel, "Provenance")

    slowest = [row for row, text in column(panel, panel.reading.case["tokens"]).items() if text][-1]
    click(panel, "choose", row=slowest, size=None)
    assert f"\n{column(panel, panel.reading.case['tokens'])[slowest]} us\n" in repr(panel)  # with no ratio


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
    frame = bench.frame.set_index("impl")
    assert {"cuda", "chosen", "torch eager", "torch.compile"} <= set(frame.index)
    assert (bench.recorded, set(frame.tokens), panel.reading.config["THREADS"]) == (False, {256}, 32)
    assert (frame.us > 0).all()
    said = ("No mismatch", "best peer", f"this config {frame.us['chosen']:.2f}", "floor", "Against the incumbent")
    assert all(each in repr(panel) for each in said)
    assert f"Measured {bench.method}, on NVIDIA" in tab(panel, "Provenance")

    panel.buttons["start"].click()
    wait_until(lambda: re.search(r"Sweep (running: [1-9]|finished)", repr(panel)))
    panel.buttons["stop"].click()
    panel.wait(60).buttons["start"].click()
    panel.controls["THREADS"].value = 128  # gets the GPU between two trials
    assert panel.wait(300).sweep.reused >= 1
    assert panel.reading.bench.timings
    assert [sum("★" in text for text in column(panel, size).values()) for size in (1, 256)] == [1, 1]
    panel.buttons["export"].click()
    assert (tables / "sum_reduce" / f"{bench.machine.arch}.json").is_file()

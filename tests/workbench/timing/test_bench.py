import dataclasses
import json
import time

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import DEVICE, ROW_SUM, run_cell
from workbench.common import Machine, interleaved, paired_ratio
from workbench.declaring import timed_source
from workbench.timing import Candidate, Floors, GraphTimer, Timing

MACHINE = Machine("Test GPU", "sm_90", {"torch": "1"}, "2000-01-01")


def made_up(times, source="", op="row_sum"):
    """`times` maps an implementation to its microseconds on 1 and on 3 tokens. All but `tiled` are peers."""
    candidates = [
        Candidate(name, name != "tiled", source if name == "tiled" else "", i) for i, name in enumerate(times)
    ]
    timings = [
        Timing(name, {"tokens": tokens, "hidden": 96}, {}, 4_000_000 * tokens, [us[i]] * 9, [us[i] / 2] * 9, 20, 1)
        for i, tokens in enumerate([1, 3])
        for name, us in times.items()
    ]
    return wb.Bench(op, MACHINE, "cold", Floors(0.5, 2000, 1000, 8000), candidates, timings)


def test_ratios_are_to_each_cases_fastest_peer():
    bench = made_up({"tiled": (2.1, 12), "torch eager": (4.2, 99), "<b>peer</b>": (9, 6)})
    ours = bench.frame.query("impl == 'tiled'")
    assert ours[["baseline", "ratio", "verdict", "floor_us", "at_floor"]].values.tolist() == [
        ["torch eager", 2, "faster", 2, True],
        ["<b>peer</b>", 0.5, "slower", 6, False],
    ]
    assert (ours.gbps.tolist()[1], bench.speedups) == (1000, {"tiled": pytest.approx(1)})
    assert "Within 10% of the floor in 1: tuning those is pointless" in repr(bench)
    assert "&lt;b&gt;peer" in bench._repr_html_()
    assert [trace.y for trace in bench.plot().data if trace.name in ("tiled", "floor")] == [(2.1, 12), (2, 6)]
    assert bench.plot(roofline=True).data[-1].y == (2000, 2000)


def test_a_case_that_no_peer_ran_does_not_count_towards_the_speedup():
    bench = made_up({"tiled": (2, 12), "peer": (6, 99)})
    bench = dataclasses.replace(bench, timings=bench.timings[:-1], left_out=["peer at tokens=3: it takes one token"])
    assert bench.speedups == {"tiled": pytest.approx(3)}
    assert "Left out: peer at tokens=3: it takes one token" in repr(bench)


def test_a_peer_that_ran_on_no_case_is_not_the_baseline_and_its_reason_is_given_once():
    bench = made_up({"tiled": (2, 12), "peer": (6, 99)})
    reasons = [f"peer at tokens={tokens}: it takes fp8" for tokens in (1, 3)]
    text = repr(dataclasses.replace(bench, timings=bench.timings[::2], left_out=reasons))
    assert "fastest peer" not in text
    assert [line for line in text.splitlines() if "fp8" in line] == ["Left out: peer at 2 cases: it takes fp8"]


def test_verdicts_on_simulated_noise():
    rng = np.random.default_rng(0)

    def verdicts(slowdown, noise):
        drift = np.linspace(1, 1.3, 21)
        pairs = drift * np.exp(noise * rng.standard_normal((100, 2, 21)))
        return [paired_ratio(first, second * slowdown).verdict for first, second in pairs]

    assert verdicts(1, 0.005).count("same") >= 95
    assert verdicts(1.05, 0.01).count("slower") >= 95
    assert verdicts(0.95, 0.01).count("faster") >= 95
    assert verdicts(1, 0.1).count("unresolved") >= 85


def test_rounds_are_shuffled_and_the_first_ones_dropped():
    order = []
    samples = interleaved([lambda n=n: order.append(n) or len(order) for n in range(3)], rounds=10)
    assert [len(taken) for taken in samples] == [10] * 3
    assert min(map(min, samples)) == 7
    assert len({tuple(order[i : i + 3]) for i in range(0, 36, 3)}) > 3


def test_results_survive_saving(tmp_path):
    bench = made_up({"tiled": (2, 12), "peer": (4, 9)}, source="abc")
    bench.save(tmp_path / "results.json")
    assert wb.load(tmp_path / "results.json") == [bench]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=9), "version is 9"),
        (lambda d: d["results"][0].pop("machine"), r"results\[0\] is damaged: machine: field required"),
        (
            lambda d: d["results"][0]["timings"][1].update(cold=["2,0"]),
            r"timings\[1\].cold\[0\]: input should be a valid number",
        ),
    ],
)
def test_damaged_results_name_their_file_and_field(tmp_path, damage, message):
    path = tmp_path / "results.json"
    made_up({"tiled": (2, 12)}).save(path)
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"results.json: .*{message}"):
        wb.load(path)


def test_regressions_are_our_own_and_beyond_the_tolerance():
    old, new = made_up({"tiled": (2, 10), "peer": (1, 1)}), made_up({"tiled": (2.05, 11), "peer": (9, 9)})
    assert [(c.impl, c.case["tokens"], c.old_us, c.new_us) for c in new.regressions(old)] == [("tiled", 3, 10, 11)]
    assert not old.regressions(new)
    for other, message in [
        (dataclasses.replace(old, machine=dataclasses.replace(MACHINE, card="Other")), "for the GPU Other"),
        (made_up({"peer": (1, 1)}), "share no implementation"),
    ]:
        with pytest.raises(ValueError, match=message):
            new.regressions(other)
    with pytest.raises(ValueError, match="nothing was timed"):
        dataclasses.replace(new, recorded=True).regressions(old)


@pytest.mark.no_gpu
def test_without_a_gpu_it_shows_a_recording_of_the_same_source_or_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiled = run_cell(ROW_SUM)["tiled"]
    assert wb.bench(tiled).frame.empty
    made_up({"tiled": (2, 12), "torch eager": (4, 9)}, timed_source(tiled)).save("recorded/run.json")
    shown = wb.bench(tiled, tokens=3)
    assert shown.frame.us.tolist() == [12, 9]
    assert "Recorded on Test GPU (torch 1), 2000-01-01" in repr(shown)
    assert "Recorded on Test GPU" in shown.plot().layout.title.subtitle.text
    edited = run_cell(ROW_SUM.replace("first + second", "second + first"))["tiled"]
    for unknown in (wb.bench(edited), wb.bench(tiled, tokens=[3, 4])):
        assert "no recorded result" in repr(unknown)


def test_launches_are_counted():
    x, tiled = torch.ones(2, 2, 8, device=DEVICE), run_cell(ROW_SUM)["tiled"]
    assert wb.count_launches(tiled, x, torch.empty_like(x[0])) == 1
    assert wb.count_launches(lambda x: (torch.empty_like(x), x.view(-1)[1:].neg().exp()), x) == 2


@pytest.mark.gpu
def test_a_real_run_with_slow_wrong_missing_and_crashing_peers():
    cell = run_cell(ROW_SUM.replace("x.sum(1)", "torch.sum(x, 1)"))
    op, tiled = cell["row_sum"], cell["tiled"]
    op.peer(lambda x, out: (time.sleep(0.002), tiled.function(x, out))[1], name="slow on the host")
    op.peer(lambda x, out: out.zero_(), name="wrong")
    op.peer(lambda x, out: None, name="absent", requires="no_such_package")
    op.peer(lambda x, out: out.flatten()[torch.full((1,), 10**6, device=x.device)], name="crashes")
    bench = wb.bench(op, tokens=3)
    rows = bench.frame.set_index("impl")
    assert list(rows.index) == ["tiled", "torch eager", "torch.compile", "slow on the host", "wrong"]
    assert rows.host_us["slow on the host"] >= 2000
    assert (rows.launches["tiled"], rows.launches["torch eager"], rows.nbytes["tiled"]) == (1, 2, 3 * 3 * 96 * 4)
    assert "should be" in rows.fault["wrong"]
    assert [reason.split()[0] for reason in bench.left_out] == ["absent:", "crashes"]
    assert bench.machine.card == torch.cuda.get_device_name()


@pytest.mark.gpu
def test_graphs_share_the_memory_of_large_results():
    graph_timer = GraphTimer(lambda _: {"x": torch.ones(2**26, device="cuda")}, "cold", returned_bytes=2**28)
    samplers = [graph_timer.sampler(lambda x: x + 1)]
    reserved = torch.cuda.memory_reserved()
    samplers += [graph_timer.sampler(lambda x: x + 2, captures=3) for _ in range(2)]
    assert torch.cuda.memory_reserved() - reserved < 2**28
    assert all(sample() > 0 for sample in samplers)


@pytest.mark.gpu
def test_a_wrong_implementation_is_not_timed():
    with pytest.raises(wb.Mismatch):
        wb.bench(run_cell(ROW_SUM.replace("first + second", "first"))["tiled"], peers=False)


def test_torch_compile_takes_a_reference_from_a_cell_at_any_number_of_shapes(monkeypatch):
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=lambda g, _: graphs.append(g) or g, **k))
    op = run_cell(ROW_SUM.replace("x.sum(1)", "torch.sum(x, 1)"))["row_sum"]
    assert wb.check(op["torch.compile"], tokens=range(2, 14), thorough=False, isolate=False).passed == 12
    assert len(graphs) == 12

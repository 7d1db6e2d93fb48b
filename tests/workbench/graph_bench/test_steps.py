import json
import random

import pytest
import torch

import workbench as wb
from serving_kernels.graphs import CaptureError, GraphPolicy, is_capturing
from tests.support import run_cell
from workbench.declaring import portable_fingerprint
from workbench.graph_bench import _steps


@pytest.fixture
def clock(clock, monkeypatch):
    """On CPU tensors the step's Python runs with graphs on too, so it can spend the clock's time."""
    monkeypatch.setattr(_steps, "device", lambda: torch.device("cpu"))
    return clock


def inputs(tokens):
    return {"x": torch.randn(tokens, 4)}


def costing(clock, off, on):
    def step(x, live_tokens):
        clock.spend((on if is_capturing() else off)(len(x)))
        return x + 1

    return step


def test_each_phase_gets_its_own_verdict_and_pays_for_padding(clock):
    steps = {
        "prefill": costing(clock, off=lambda rows: rows, on=lambda rows: rows),
        "decode": costing(clock, off=lambda rows: 100, on=lambda rows: 25),
    }
    result = wb.compare_graphs(steps, inputs, prefill=[33, 5], decode=[1, 13], rounds=5)
    assert result.frame[["tokens", "size", "off_us", "on_us"]].values.tolist() == [
        [5, 8, 5, 8], [33, 48, 33, 48], [1, 1, 100, 25], [13, 16, 100, 25]
    ]  # fmt: skip
    assert result.verdicts == {"prefill": "slower", "decode": "faster"}
    assert result.policy() == GraphPolicy(prefill=False, decode=True)
    lines = repr(result).splitlines()
    assert lines[-1] == "Measured on GPU (torch 2), 2030-01-01."
    assert lines[:3] == [
        "Graphs of step",
        "prefill: 0.66x (0.66 to 0.66), graphs are slower.",
        "decode: 4.00x (4.00 to 4.00), graphs are faster.",
    ]
    assert [trace.y for trace in result.plot().data] == [(5, 33), (8, 48), (100, 100), (25, 25)]


@pytest.mark.parametrize(
    ("on", "verdict", "choice"),
    [
        (lambda rows, noise: 113 * noise.gauss(1, 0.03), "slower", False),
        (lambda rows, noise: 100 * noise.gauss(1, 0.01), "same", None),
        (lambda rows, noise: 100 * noise.lognormvariate(-0.18, 0.6), "unresolved", None),
        (lambda rows, noise: 20 if rows == 1 else 150, "mixed", None),
    ],
)
def test_only_a_resolved_difference_becomes_a_choice(clock, on, verdict, choice):
    noise = random.Random(0)
    result = wb.compare_graphs(costing(clock, lambda rows: 100, lambda rows: on(rows, noise)), inputs, decode=[1, 8])
    assert (result.verdicts, result.policy()) == ({"decode": verdict}, GraphPolicy(decode=choice))


def test_drift_and_one_bad_run_are_no_evidence(clock):
    def drifting(rows):
        return 100 * (1 + 5 * clock.now) + (10_000 if 0.01 < clock.now < 0.0101 else 0)

    result = wb.compare_graphs(costing(clock, drifting, drifting), inputs, decode=4)
    samples = result.timings[0].off + result.timings[0].on
    assert sorted(samples)[-3] > 1.1 * min(samples)
    assert result.verdicts == {"decode": "same"}


def test_a_step_that_padding_changes_is_not_timed(clock):
    def centred(x, live_tokens):
        return {"hidden": x - x.mean(0)}

    with pytest.raises(wb.Mismatch, match=r"(?s)centred with graphs on is wrong: result.hidden\[0, 0\].*tokens=3"):
        wb.compare_graphs(centred, inputs, decode=[2, 3])


def test_a_step_that_reuses_its_output_is_still_checked(clock):
    out = torch.empty(2, 4)
    with pytest.raises(wb.Mismatch):
        wb.compare_graphs(lambda x, live_tokens: torch.add(x, is_capturing(), out=out[: len(x)]), inputs, decode=2)


def test_tolerances_and_own_comparisons(clock):
    def step(x, live_tokens):
        clock.spend(1)
        return x + 0.01 * is_capturing()

    assert wb.compare_graphs(step, inputs, decode=2, atol=0.02, rounds=5).timings
    assert wb.compare_graphs(step, inputs, decode=2, compare=lambda on, off: None, rounds=5).timings
    with pytest.raises(wb.Mismatch, match="not close"):
        wb.compare_graphs(step, inputs, decode=2, compare=torch.testing.assert_close)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"decode": []}, "both empty"),
        ({"decode": [0]}, "a number in decode is 0"),
        ({"sizes": [1, 2]}, "decode has 3 tokens, but sizes has none as large"),
        ({"sizes": 8}, "sizes is 8 but must be a list"),
        ({"rounds": 1}, "rounds is 1"),
        ({"step": {"prefill": len}}, "with 'decode' among them"),
        ({"step": lambda x, live_tokens: None}, "returns no tensor"),
        ({"inputs": torch.ones(3, 4)}, "inputs is Tensor but must be a function"),
        ({"inputs": torch.ones}, "must return a dict"),
        ({"inputs": lambda tokens: inputs(2)}, "it needs 3 rows"),
        ({"inputs": lambda tokens: {"x": torch.ones(3, device="meta")}}, "inputs put x on meta"),
        ({"compare": torch.equal}, "compare returned True"),
        ({"compare": torch.equal, "atol": 1}, "compare replaces it"),
    ],
)
def test_mistakes_are_named(clock, changes, said):
    with pytest.raises((TypeError, ValueError), match=said):
        wb.compare_graphs(**{"step": lambda x, live_tokens: x, "inputs": inputs, "decode": 3} | changes)


def test_saving_and_escaping(clock, tmp_path):
    name, path = '<b>{"phase":', tmp_path / "graphs.json"
    result = wb.compare_graphs(costing(clock, float, float), inputs, decode=3, sizes=[7], name=name, rounds=5)
    assert "<b>{" not in result._repr_html_()
    result.save(path)
    assert wb.load(path) == [result]
    document = json.loads(path.read_text())
    document["results"][0]["timings"][0]["on"].pop()
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"timings\[0\].on has 4 times but must have 5"):
        wb.load(path)


CELL = """
import threading

import torch

import serving_kernels as sk
from serving_kernels.graphs import GraphRunner

device, SCALE, lock = "cpu", 2, threading.Lock()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.table = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.randn(9)

    def forward(self, x, live_tokens):
        return self.layers(x) * SCALE


runner = GraphRunner(Model(), dict(x=torch.ones(1, 4)), [2])


def step(x, live_tokens):
    with lock:
        return runner(x=x.to(device))
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("", "", True),  # other random weights
        ('"cpu"', '"cuda:0"', True),
        ('"cpu"', 'torch.device("cuda")', True),
        ("torch.ones(1, 4)", "torch.ones(5, 4)", True),
        (", 2,", ", 3,", False),
        ("* SCALE", "+ SCALE", False),
        ("ReLU", "SiLU", False),
        ("[2]", "[4]", False),
    ],
)
def test_the_fingerprint_covers_source_but_not_weights_or_devices(old, new, is_same):
    first, second = (portable_fingerprint(run_cell(source)["step"]) for source in (CELL, CELL.replace(old, new)))
    assert (first == second) == is_same


def test_without_a_gpu_only_the_recording_of_that_source_is_shown(clock, lose_the_gpu):
    step = costing(clock, lambda rows: 9, lambda rows: 3)
    measured = wb.compare_graphs(step, inputs, decode=3, name="../a step", rounds=5)
    lose_the_gpu()
    clock.now = 0.0
    shown = wb.compare_graphs(step, inputs, decode=3, name="../a step")
    assert (shown.timings, shown.policy()) == (measured.timings, GraphPolicy(decode=True))
    assert "Recorded on GPU (torch 2), 2030-01-01" in repr(shown)
    for other, tokens in ((step, 4), (costing(clock, lambda rows: 9, lambda rows: 4), 3)):
        empty = wb.compare_graphs(other, inputs, decode=tokens, name="../a step")
        assert "no recorded result" in repr(empty)
        assert (empty.policy(), len(empty.frame.ratio), empty.plot().data) == (GraphPolicy(), 0, ())
    assert clock.now == 0


@pytest.mark.no_gpu
def test_a_cpu_is_never_timed():
    assert not wb.compare_graphs(lambda x, live_tokens: 1 / 0, inputs, decode=1).timings


@pytest.mark.gpu
def test_a_real_run():
    def step(x, live_tokens):
        for _ in range(100):
            x = x + 1
        return x

    result = wb.compare_graphs(step, inputs, prefill=33, decode=[1, 3], rounds=5)
    assert result.machine.card == torch.cuda.get_device_name()
    assert result.frame["size"].tolist() == [48, 1, 4]
    assert all(len(t.on) == len(t.off) == 5 and min(t.on + t.off) > 0 for t in result.timings)


@pytest.mark.gpu
def test_a_value_that_the_capture_freezes_is_caught_and_so_is_a_wait():
    with pytest.raises(wb.Mismatch):
        wb.compare_graphs(lambda x, live_tokens: x * len(x), inputs, decode=3)
    with pytest.raises(CaptureError):
        wb.compare_graphs(lambda x, live_tokens: x * live_tokens.item(), inputs, decode=3)

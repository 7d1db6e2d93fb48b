"""What the panel makes of a benchmark on a GPU. The benchmark here has given times, so no GPU is needed."""

import dataclasses
import types

import pytest

import workbench as wb
from tests.support import ROOT
from tests.workbench.panels.driving import click
from tests.workbench.tuning.fakes import doubling
from workbench.common import this_machine
from workbench.declaring import plain
from workbench.panels import _reading
from workbench.timing import Bench, Candidate, Timing

TIMES = {"moody": 19.2, "chosen": 16.0, "other": 8.7, "torch eager": 30.0, "torch.compile": 12.0}


@pytest.fixture
def op(monkeypatch):
    floors = next(b for b in wb.load(ROOT / "workbench/recorded/bench.json") if isinstance(b, Bench)).floors

    def run_bench(impls, cases, cache, *_):
        if any(impl.name == "fails when timed" for impl in impls):
            raise RuntimeError("it failed")
        entrants = [Candidate(impl.name, impl.is_peer, "", 0) for impl in impls]
        samples = {impl.name: [TIMES[impl.name]] * 5 for impl in impls}
        timings = [Timing(i.name, plain(cases[0]), i.defaults, 768, *[samples[i.name]] * 2, 1, 1) for i in impls]
        return Bench("double", dataclasses.replace(this_machine(), card="Some GPU"), cache, floors, entrants, timings)

    monkeypatch.setattr(_reading, "torch", types.SimpleNamespace(cuda=types.SimpleNamespace(is_available=lambda: True)))
    monkeypatch.setattr(_reading, "run_bench", run_bench)
    return doubling(["usual", "quick"]).op


def test_before_any_sweep_it_says_that_another_implementation_is_faster(tuner, op):
    op.impl(op["moody"].function, name="other", mode=["usual"])
    op.impl(lambda x, out, n=1: None, name="wrong", n=[1])
    panel = tuner(op, peers=True).wait(120)
    assert "19.20 us, 1.60x slower than the best peer\nthis config 19.20 us, torch.compile 12.00 us" in repr(panel)
    assert "Best so far: other, 8.70 us" in repr(panel)

    panel.controls["mode"].value = "quick"
    assert "16.00 us, 1.33x slower" in repr(panel.wait(120))
    assert "Against the incumbent: 1.20x, faster." in repr(panel)
    assert click(panel, "best").controls["impl"].label == "other"


def test_another_implementations_failure_is_not_blamed_on_the_chosen_one(tuner, op):
    op.impl(op["moody"].function, name="fails when timed", mode=["usual"])
    reading = tuner(op).wait(120).reading
    assert (reading.error, [timing.impl for timing in reading.bench.timings]) == ("", ["moody"])

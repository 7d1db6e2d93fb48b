"""The docs mark recorded timings of a kernel or config that no longer ships."""

import dataclasses

import pytest

import workbench as wb
from scripts._paths import RECORDED
from scripts._recordings import outdated_cases
from scripts.write_figures import cells, headline, recorded_benches
from workbench.declaring import label, make_inputs, timed_source

OP = wb.ops["align_blocks"]


def as_shipped(bench):
    """The recording as it would be if it were made today."""
    entrants = [e if e.is_peer else dataclasses.replace(e, source=timed_source(OP[e.name])) for e in bench.entrants]
    inputs = {label(case): make_inputs(OP, case) for case in OP.cases}
    timings = [
        dataclasses.replace(t, config=OP[t.impl]._tuned(inputs[label(t.case | {"routing": "even"})], "sm_90"))
        for t in bench.timings
    ]
    return dataclasses.replace(bench, entrants=entrants, timings=timings)


def changed(bench, impl, tokens, **fields):
    timings = [
        dataclasses.replace(t, **fields) if (t.impl, t.case["tokens"]) == (impl, tokens) else t for t in bench.timings
    ]
    return dataclasses.replace(bench, timings=timings)


@pytest.fixture(params=["bench.json", "other_data.json"])
def bench(request):
    return as_shipped(next(bench for bench in wb.load(RECORDED / request.param) if bench.op == OP.name))


def test_a_current_recording_has_no_mark(bench):
    assert outdated_cases(bench) == set()
    assert "†" not in cells(bench)


@pytest.mark.parametrize("impl", ["cuda", "triton"])
def test_another_config_marks_its_row_alone(bench, impl):
    old = changed(bench, impl, 64, config={"WARPS": 3})
    row, note = (line for line in cells(old).splitlines() if "†" in line)
    assert row.startswith("| 64 |")
    assert "has changed since" in note
    assert "| `align_blocks` † |" in headline(recorded_benches() | {OP.name: old})
    assert "| `align_blocks` |" in headline(recorded_benches() | {OP.name: bench})


def test_another_source_marks_every_case(bench):
    entrants = [dataclasses.replace(e, source="0") if e.name == "cuda" else e for e in bench.entrants]
    assert len(outdated_cases(dataclasses.replace(bench, entrants=entrants))) == len(OP.cases)


def test_a_case_that_was_never_swept_is_refused(bench):
    with pytest.raises(ValueError, match="no recorded sweep at tokens=7"):
        outdated_cases(changed(bench, "cuda", 64, case={"tokens": 7}))

"""The docs mark recorded timings of a kernel or config that no longer ships."""

import dataclasses

import pytest

import workbench as wb
from scripts import record_results
from scripts._paths import RECORDED
from scripts._recordings import outdated_cases, selections
from scripts.write_figures import cells, headline, recorded_benches
from workbench.declaring import label, make_inputs, timed_source
from workbench.model_shapes import cases_of
from workbench.storage import save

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


def headline_with(bench):
    """The README shows only the op's own cases, so those on other data stand in for them."""
    timings = [dataclasses.replace(t, case=t.case | {"routing": "even"}) for t in bench.timings]
    return headline(recorded_benches() | {OP.name: dataclasses.replace(bench, timings=timings)})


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
    assert "| `align_blocks` † |" in headline_with(old)
    assert "| `align_blocks` |" in headline_with(bench)


def test_another_source_marks_every_case(bench):
    entrants = [dataclasses.replace(e, source="0") if e.name == "cuda" else e for e in bench.entrants]
    assert len(outdated_cases(dataclasses.replace(bench, entrants=entrants))) == len(OP.cases)


def test_a_case_that_was_never_swept_is_refused(bench):
    with pytest.raises(ValueError, match="no recorded sweep at tokens=7"):
        outdated_cases(changed(bench, "cuda", 64, case={"tokens": 7}))


def test_a_recording_that_lacks_a_case_says_so_and_gets_no_mean():
    whole = recorded_benches()[OP.name]
    part = dataclasses.replace(whole, timings=[t for t in whole.timings if t.case["tokens"] != 64])
    assert "Not timed yet:**\n\n- tokens=64" in cells(part)
    assert "Not timed" not in cells(whole)
    assert "| `align_blocks`" not in headline(recorded_benches() | {OP.name: part})


def test_each_figure_names_the_gpu_that_it_was_measured_on():
    bench = recorded_benches()[OP.name]
    elsewhere = dataclasses.replace(bench, machine=dataclasses.replace(bench.machine, card="NVIDIA B200"))
    row, caption = (line for line in headline(recorded_benches() | {OP.name: elsewhere}).splitlines() if "B200" in line)
    assert row.startswith("| `align_blocks` |")
    assert str(bench.machine.card) in caption
    assert "Timed on the B200" in cells(elsewhere)


@pytest.mark.parametrize("missing", [[1, 4096], [1, 64, 1024, 4096, 16384]], ids=["some", "all"])
def test_only_the_missing_cases_are_timed_and_they_take_their_places(tmp_path, monkeypatch, missing):
    whole, asked = recorded_benches()["permute"], []

    def with_tokens(wanted):
        return dataclasses.replace(whole, timings=[t for t in whole.timings if wanted(t.case["tokens"])])

    def bench(op, tokens, **_):
        asked.append(tokens)
        return with_tokens(lambda each: each == tokens)

    part = with_tokens(lambda tokens: tokens not in missing)
    save([recorded_benches()[OP.name], *([part] if part.timings else [])], tmp_path / "bench.json")
    monkeypatch.setattr(record_results, "RECORDED", tmp_path)
    monkeypatch.setattr(wb, "bench", bench)
    record_results.record_op("permute", only_missing=True)
    assert asked == missing
    assert wb.load(tmp_path / "bench.json")[1].timings == whole.timings
    elsewhere = dataclasses.replace(whole, machine=dataclasses.replace(whole.machine, card="another GPU"))
    with pytest.raises(SystemExit, match="another GPU"):
        record_results.joined(whole, elsewhere, wb.ops["permute"].cases)


def test_a_run_that_lost_a_peer_for_lack_of_memory_is_not_recorded(tmp_path, monkeypatch):
    full = dataclasses.replace(recorded_benches()["permute"], left_out=["sgl_kernel at tokens=1: CUDA out of memory"])
    monkeypatch.setattr(record_results, "RECORDED", tmp_path)
    monkeypatch.setattr(wb, "bench", lambda op: full)
    with pytest.raises(SystemExit, match="too full for sgl_kernel"):
        record_results.record_op("permute")


@pytest.mark.parametrize("name", wb.ops)
def test_the_values_of_a_case_select_that_case_alone(name):
    op = wb.ops[name]
    for selection in selections(name).values():
        cases = cases_of(op, [], selection)
        assert [cases_of(op, [], case) for case in cases] == [[case] for case in cases]

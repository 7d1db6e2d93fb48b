import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from serving_kernels.runtime import tuned_choice
from tests.support import run_cell
from tests.workbench.tuning.fakes import doubling, looked_up
from workbench.tuning._ranking import fewest_configs

TIMES = {
    "default": 20,
    "small": {1: 10, 2: 10.1, 64: 30},
    "medium": {1: 11, 2: 10, 64: 30},
    "large": {1: 30, 2: 30, 64: 10},
}


def exported(store, path=None, **narrow):
    impl = doubling(list(TIMES), sizes=[1, 2, 64])
    sweep = wb.sweep(impl, timer=looked_up(TIMES), store=store, **narrow)
    return impl, sweep, sweep.export(path)


def test_the_table_has_the_fewest_configs_and_its_provenance(store, tables):
    _, sweep, path = exported(store)
    assert [trial.config["mode"] for trial in sweep.best] == ["small", "medium", "large"]
    table = json.loads(path.read_text())
    assert [entry["config"]["mode"] for entry in table["entries"]] == ["small", "small", "large"]
    (run,) = table["runs"].values()
    assert (table["version"], run["sources"], run["versions"]) == (1, sweep.sources, sweep.machine.versions)
    assert tuned_choice("double", sweep.machine.arch, {"n": 50, "dtype": "float32"}).config == {"mode": "large"}


@given(st.lists(st.lists(st.sampled_from([10, 10.1, 10.3, 12]), min_size=5, max_size=5), min_size=1, max_size=6))
def test_no_smaller_set_of_configs_would_do(rows):
    samples = {str(case): {("impl", str(c)): [us] for c, us in enumerate(row)} for case, row in enumerate(rows)}
    picks = fewest_configs(samples, {case: min(times, key=times.get) for case, times in samples.items()})

    def covers(configs):
        return all(min(row[c] for c in configs) <= 1.02 * min(row) for row in rows)

    assert all(samples[case][key][0] <= 1.02 * min(rows[int(case)]) for case, key in picks.items())
    smallest = next(size for size in range(1, 6) if any(map(covers, itertools.combinations(range(5), size))))
    assert len(set(picks.values())) == smallest


def test_exporting_again_keeps_the_other_cases(store, tmp_path):
    exported(store, tmp_path / "table.json", n=[1, 2])
    *_, path = exported(store, tmp_path / "table.json", n=[2, 64])
    entries = json.loads(path.read_text())["entries"]
    assert [(entry["case"]["n"], entry["config"]["mode"]) for entry in entries] == [
        (1, "small"),
        (2, "medium"),
        (64, "large"),
    ]


def test_export_does_not_overwrite_another_file(store, tmp_path):
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match=r"notes\.json: format must be"):
        exported(store, tmp_path / "notes.json")
    assert (tmp_path / "notes.json").read_text() == '{"mine": 1}'


def kinds(audit):
    return [(finding.kind, finding.entry[-3:]) for finding in audit.findings]


def test_audit_passes_a_fresh_table_and_finds_a_beaten_entry(store, tables, cache):
    impl, _, _ = exported(store)
    audit = wb.audit(impl.op, timer=looked_up(TIMES))
    assert (audit.ok, audit.entries) == (True, 3)
    audit = wb.audit(impl.op, timer=looked_up(TIMES | {"default": {1: 9.8, 2: 20, 64: 8}}))
    assert kinds(audit) == [("beaten", "[2]")]
    assert "moody(mode=default) takes 8.00 us" in repr(audit)


def test_an_entry_that_loses_only_once_is_not_beaten(store, tables, cache, tmp_path):
    impl, _, _ = exported(store)
    lucky = tmp_path / "lucky"

    def timer(run, config):
        return looked_up(TIMES | {"default": {1: 9.8, 2: 20, 64: 8}} if lucky.exists() else TIMES)(run, config)

    lucky.touch()
    assert kinds(wb.audit(impl.op, timer=timer)) == [("beaten", "[2]")]
    lucky.unlink()  # the store still holds the lucky times, which the next audit starts from
    assert wb.audit(impl.op, timer=timer).ok


def test_an_entry_that_fails_only_while_timed_is_wrong(store, tables, cache):
    impl, _, _ = exported(store)
    without_large = {mode: us for mode, us in TIMES.items() if mode != "large"}
    assert kinds(wb.audit(impl.op, timer=looked_up(without_large))) == [("wrong", "[2]")]


@pytest.mark.parametrize(
    ("mode", "error"),
    [
        ("needs room", torch.OutOfMemoryError("the GPU is full")),
        ("driver needs room", RuntimeError("CUDA error: out of memory")),
        ("our driver call needs room", RuntimeError("cuModuleLoadData failed: CUDA_ERROR_OUT_OF_MEMORY")),
    ],
)
def test_a_full_gpu_ends_an_audit_and_blames_no_entry(store, tables, cache, mode, error):
    def timer(run, config):
        raise error

    impl, _, path = exported(store)
    with pytest.raises(torch.OutOfMemoryError, match=f"cannot audit .*{error}"):
        wb.audit(impl.op, timer=timer)

    path.write_text(path.read_text().replace('"large"', f'"{mode}"'))
    with pytest.raises(torch.OutOfMemoryError, match=f"cannot audit .*{error}"):
        wb.audit(impl.op)


def test_audit_finds_wrong_and_stale_entries(store, tables, cache):
    impl, _, path = exported(store)
    table = json.loads(path.read_text())
    table["entries"][0]["config"] = {"mode": "stops short"}
    table["entries"][1]["config"] = {"mood": "small"}
    path.write_text(json.dumps(table))
    assert sorted(kinds(wb.audit(impl.op, timer=looked_up(TIMES)))) == [("stale", "[1]"), ("wrong", "[0]")]

    impl.op.impl(lambda x, out, mode="default": out.copy_(x + x), name="moody", mode=list(TIMES))
    audit = wb.audit(impl.op, timer=looked_up(TIMES | {"stops short": 10}))
    assert kinds(audit) == [("stale", "[0]"), ("stale", "[1]"), ("stale", "[2]")]


def test_audit_knows_the_hash_of_an_older_table_which_covered_the_launchers_path(store, tables, cache):
    impl, _, path = exported(store)
    table = json.loads(path.read_text())
    (run,) = table["runs"].values()
    run["sources"]["moody"] = "a973c892d650df3e"
    path.write_text(json.dumps(table))

    def audited(file):
        source = 'def moody(x, out, mode="default"):\n    assert __file__\n    out.copy_(2 * x)'
        impl.op.impl(run_cell(source, {"__name__": "__main__", "__file__": file})["moody"], mode=list(TIMES))
        return {kind for kind, _ in kinds(wb.audit(impl.op))}

    assert (audited("/my/ops/mine.py"), audited("/my/ops/other.py")) == (set(), {"stale"})

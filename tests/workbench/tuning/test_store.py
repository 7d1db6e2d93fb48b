import dataclasses
import errno
import fcntl
import json
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

import workbench as wb
from tests.support import ROOT, ROW_SUM, python, run_cell, wait_until
from tests.workbench.tuning.fakes import doubling, looked_up, winners
from workbench.isolation import Worker
from workbench.tuning import Store

TIMES = {"a": 3, "b": 1, "c": 2}


def constant(run, config):
    return 1


def sweep_abc(store, **options):
    return wb.sweep(doubling("abc"), timer=looked_up(TIMES), store=store, **options)


def test_an_unchanged_sweep_measures_nothing_again(store):
    first = sweep_abc(store)
    content = store.read_bytes()
    second = sweep_abc(store)
    assert (first.reused, second.reused, sweep_abc(store.with_name("other")).reused) == (0, 3, 0)
    assert (second.trials, store.read_bytes()) == (first.trials, content)
    assert sweep_abc(store, fresh=True).reused == 0


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    path = tmp_path_factory.mktemp("swept") / "store.jsonl"
    wb.sweep(run_cell(ROW_SUM)["tiled"], tokens=1, BLOCK=64, timer=constant, thorough=False, store=path)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "options", "reused"),
    [
        pytest.param("", "", {}, 1, id="nothing"),
        pytest.param("columns < hidden", "hidden > columns", {}, 0, id="kernel"),
        pytest.param("first + second", "second + first", {}, 0, id="helper"),
        pytest.param("x.sum(1)", "x[:, 0] + x[:, 1]", {}, 0, id="reference"),
        pytest.param(
            "torch.randn(tokens, 2, hidden)", "torch.randn(tokens, 2, hidden + 8)[..., :hidden]", {}, 0, id="layout"
        ),
        pytest.param("", "", {"hidden": 64}, 0, id="case"),
        pytest.param("", "", {"cache": "warm"}, 0, id="cache state"),
        pytest.param("", "", {"timer": lambda run, config: 2}, 0, id="timer"),
    ],
)
def test_a_change_invalidates_results(store, swept, old, new, options, reused):
    store.write_bytes(swept)
    tiled = run_cell(ROW_SUM.replace(old, new))["tiled"]
    assert (
        wb.sweep(
            tiled, **{"tokens": 1, "BLOCK": 64, "timer": constant, "thorough": False} | options, store=store
        ).reused
        == reused
    )


@pytest.mark.parametrize(
    "change", [{"card": "another GPU"}, {"versions": {"triton": "99"}}, "another GPU of the model"]
)
def test_another_gpu_or_compiler_invalidates_results(store, monkeypatch, change):
    sweep_abc(store)
    call = Worker.call

    def elsewhere(worker, method, *args, **options):
        answer = call(worker, method, *args, **options)
        if isinstance(change, str):
            return change if method == "gpu_id" else answer
        return dataclasses.replace(answer, **change) if method == "machine" else answer

    monkeypatch.setattr(Worker, "call", elsewhere)
    assert sweep_abc(store).reused == 0


def test_a_longer_config_list_reuses_trials_but_not_the_winner(store):
    sweep_abc(store)
    times = looked_up(TIMES)
    assert winners(wb.sweep(doubling("abc"), mode=["a", "c"], timer=times, store=store)) == ["c"]
    assert wb.sweep(doubling("abc"), dtype=torch.float16, timer=times, store=store).reused == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[: len(line) // 2],
        lambda line: b"\xff\xfe",
        lambda line: b"[]",
        lambda line: line.replace(b'"us": 3', b'"us": 0'),
        lambda line: line.replace(b'"status"', b'"statue"'),
        lambda line: line.replace(b'"version": 1', b'"version": 2'),
    ],
)
def test_a_damaged_line_costs_that_line_and_a_warning(store, damage):
    sweep_abc(store)
    first, *rest = store.read_bytes().splitlines()
    store.write_bytes(b"\r\n".join([damage(first), *rest]))
    with pytest.warns(UserWarning, match="skipping line 1:"):
        sweep = sweep_abc(store)
    assert (sweep.reused, winners(sweep)) == (2, ["b"])
    with pytest.warns(UserWarning, match="skipping line 1:"):
        assert sweep_abc(store).reused == 3


def test_an_empty_store_is_a_miss_and_one_that_cannot_be_written_still_hits(store, monkeypatch):
    store.touch()
    assert sweep_abc(store).reused == 0
    opened = type(store).open

    def read_only(path, mode="r", *args, **kwargs):  # chmod would not stop root
        if path == store and mode != "rb":
            raise PermissionError(13, "Permission denied")
        return opened(path, mode, *args, **kwargs)

    monkeypatch.setattr(type(store), "open", read_only)
    with pytest.warns(UserWarning, match="new results will not be kept"):
        assert sweep_abc(store, n=[1, 2]).reused == 3


def _append_many(path, writer):
    for n in range(300):
        Store(path).append({"key": f"{writer}-{n}", "padding": "x" * 10_000})


def test_two_writers_lose_nothing(store):
    with ProcessPoolExecutor(2, get_context("forkserver")) as pool:
        list(pool.map(_append_many, [store] * 2, "ab"))
    assert len(Store(store).read()) == 600


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_resumes_and_loses_one_measurement_at_most(store, tmp_path, ending):
    log, go_file = tmp_path / "measured", tmp_path / "go on"
    script = f"""
import os, pathlib, signal, time, workbench as wb
from tests.workbench.tuning.fakes import doubling
signal.signal(signal.SIGINT, signal.default_int_handler)

def timer(run, config):
    with open({str(log)!r}, "a") as file:
        print(config["mode"], os.getpid(), file=file)
    while len(set(open({str(log)!r}))) > 3 and not pathlib.Path({str(go_file)!r}).exists():
        time.sleep(0.05)
    return 1

print(wb.sweep(doubling("abcdef"), timer=timer, store={str(store)!r}).reused)
"""
    process = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.DEVNULL)
    wait_until(lambda: log.exists() and len(set(log.read_text().splitlines())) == 4)
    process.send_signal(ending)
    process.wait()
    worker = int(log.read_text().split()[-1])
    wait_until(lambda: not _is_running(worker))
    assert [json.loads(line)["record"]["kind"] for line in store.read_text().splitlines()] == ["trial"] * 3
    go_file.touch()
    assert python("-c", script, cwd=ROOT).stdout.strip() == "3"


def _is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().split()[2] != "Z"
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("name", ["bench.json", "sweep.json", "table.json", "../test_stored_formats.py"])
def test_a_file_that_is_no_store_is_refused_and_kept(store, name):
    store.write_bytes(content := (ROOT / "tests/project/version_1" / name).read_bytes())
    with pytest.raises(ValueError, match="is not a sweep store"):
        sweep_abc(store)
    with pytest.raises(ValueError, match="is the folder"):
        sweep_abc(store.parent)
    assert store.read_bytes() == content


@pytest.mark.parametrize("length", [5, 40])
def test_a_store_whose_first_write_was_cut_short_is_still_a_store(store, length):
    store.write_bytes((ROOT / "tests/project/version_1/store.jsonl").read_bytes()[:length])
    with pytest.warns(UserWarning, match="skipping line 1:"):
        assert winners(sweep_abc(store)) == ["b"]


def test_results_do_not_replace_a_store_or_a_table(store, tmp_path):
    sweep = sweep_abc(store)
    for path in (store, sweep.export(tmp_path / "table.json")):
        content = path.read_bytes()
        with pytest.raises(ValueError, match="name another file"):
            sweep.save(path)
        assert path.read_bytes() == content


def test_a_store_works_on_a_file_system_without_flock(store, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert [sweep_abc(store).reused for _ in range(2)] == [0, 3]


def _export_many(sweep, path, writer):
    (trial,) = sweep.best
    for n in range(writer, 60, 2):
        one = dataclasses.replace(trial, case={"n": n})
        dataclasses.replace(sweep, trials=[one], table_cases={f"n={n}": {"n": n}}).export(path)


def test_two_exports_to_one_table_lose_nothing_even_through_a_link(store, tmp_path):
    (folder := tmp_path / "tables").mkdir()
    (link := folder / "link.json").symlink_to(table := folder / "table.json")
    with ProcessPoolExecutor(2, get_context("forkserver")) as pool:
        list(pool.map(_export_many, [sweep_abc(store)] * 2, [table, link], [0, 1]))
    assert sorted(entry["case"]["n"] for entry in json.loads(table.read_text())["entries"]) == list(range(60))
    assert (link.is_symlink(), sorted(folder.iterdir())) == (True, [link, table])

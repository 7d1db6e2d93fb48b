"""Files written by earlier releases must open whole. Add a folder for each new version, and never edit one."""

from pathlib import Path

import workbench as wb
from serving_kernels.runtime._table_format import read_table
from workbench.tuning._store import Store

VERSION_1 = Path(__file__).with_name("version_1")


def test_a_tuned_table():
    _, entries = read_table(VERSION_1 / "table.json", "topk_postprocess", "sm_90")
    assert [entry.config["ROWS"] for entry in entries] == [4, 16, 16, 32, 16]


def test_a_sweep_store():
    trial, final, verdict = Store(VERSION_1 / "store.jsonl").read().values()
    assert (trial["us"], len(final["finalists"][0]["samples"]), verdict["status"]) == (1.0074, 20, "passed")


def test_a_benchmark():
    (bench,) = wb.load(VERSION_1 / "bench.json")
    assert bench.frame.us.round(2).tolist() == [1.75, 11.06, 1.76, 6.61, 24.75, 6.06, 81.04, 397.78, 66.53]


def test_a_sweep():
    (sweep,) = wb.load(VERSION_1 / "sweep.json")
    assert (len(sweep.rejected), [trial.us for trial in sweep.best]) == (6, [1.435, 2.068])

"""Files written by earlier releases must open whole. Add a folder for each new version, and never edit one."""

from pathlib import Path

import pytest

import workbench as wb
from serving_kernels.runtime import tuned_choice
from serving_kernels.runtime.dispatch import read_table
from tests.support import ROW_SUM, run_cell
from workbench.declaring import fingerprint
from workbench.tuning import Store

VERSION_1 = Path(__file__).with_name("version_1")
VERSION_2 = Path(__file__).with_name("version_2")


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


def test_results_with_times_in_a_chain():
    bench, sweep, profile = (wb.load(VERSION_2 / f"{kind}.json")[0] for kind in ("bench", "sweep", "profile"))
    assert (bench.frame.us.round(2).tolist(), bench.method) == ([1.5, 1.67], "in a chain, behind its producer")
    assert ([trial.us for trial in sweep.best], sweep.chain) == ([5.213], True)
    assert profile.bound == "bank conflicts"


def test_a_comparison_of_graphs():
    (result,) = wb.load(VERSION_1 / "graphs.json")
    assert result.frame[["size", "off_us", "on_us"]].values.tolist() == [[112, 800, 1000], [16, 400, 100]]
    assert result.verdicts == {"prefill": "slower", "decode": "faster"}


def test_a_comparison_of_generations():
    (result,) = wb.load(VERSION_1 / "generations.json")
    assert result.frame["median"].round(2).tolist() == [8, 8, 2.5, 1.25, 2, 1, 357.14, 454.55]
    assert result.left_out == ["peer: No module named 'sgl_kernel'"]


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("topk_route", {"experts": 256, "groups": 8, "top_k": 8, "itemsize": 4, "mapped": True, "tokens": 16384}),
        ("topk_postprocess", {"top_k": 8, "tokens": 16384}),
    ],
)
def test_a_look_up_that_does_not_know_of_counting_is_not_counted(op, case):
    plain, counted = (tuned_choice(op, "sm_90", {"counted": value} | case) for value in (False, True))
    assert tuned_choice(op, "sm_90", case) == plain != counted


def test_an_export_replaces_an_entry_that_does_not_know_of_counting(tmp_path, cache):
    options = {"tokens": 1, "post": "map+mask", "timer": lambda run, config: 1.0, "thorough": False}
    sweep = wb.sweep(wb.ops["topk_postprocess"]["triton"], ROWS=16, num_warps=4, PDL=True, **options)
    table = sweep.export(tmp_path / "table.json")
    table.write_text(table.read_text().replace('"counted": false, ', "", 1))
    assert "counted" not in table.read_text()
    assert sweep.export(table).read_text().count('"backend"') == 1


def test_a_users_kernel_keeps_the_source_hash_that_their_tables_hold():
    direct = "from serving_kernels import sum_reduce\ndef direct(x, out): sum_reduce(x, out=out)\n"
    cell = run_cell(ROW_SUM + direct)
    assert [fingerprint(cell["tiled"].function), fingerprint(cell["direct"])] == [
        "94a2ea61224bad63",
        "b04976644fbb73d4",
    ]

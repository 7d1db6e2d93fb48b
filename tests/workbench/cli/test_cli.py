import re

import pytest
import torch

import workbench as wb
from scripts._paths import PERFORMANCE
from tests.support import ROW_SUM
from workbench.declaring import Impl


@pytest.fixture
def ops_file(tmp_path):
    (tmp_path / "my_ops.py").write_text(ROW_SUM)
    return tmp_path / "my_ops.py"


def test_doctor(workbench):
    code, said = workbench("doctor")
    assert code == 0
    assert "yes compile CUDA C++" in said
    assert ("yes" if torch.cuda.is_available() else "no ") + " run and time on a GPU" in said


def test_doctor_names_each_missing_peers_package_as_the_manual_does(workbench, monkeypatch):
    """A module's name may be that of an unrelated package on PyPI."""
    monkeypatch.setattr(Impl, "_missing", lambda self: "not installed")
    suggested = set(re.findall(r"pip install (\S+), in a release", workbench("doctor")[1]))
    peers = PERFORMANCE.read_text().partition("## Peers")[2].partition("\n## ")[0]
    assert "sglang-kernel" in suggested
    assert suggested <= set(re.findall(r"(?m)^\| [^|]+ \| `(\S+)` \|", peers))


def test_check_exits_by_its_verdict(workbench, ops_file):
    code, said = workbench(
        "check", "sum_reduce", "-i", "triton", "-c", "tokens=2", "-c", "hidden=40", "-c", "dtype=float16"
    )
    assert (code, said.splitlines()[0]) == (0, "Check of sum_reduce (triton): no mismatch")
    ops_file.write_text(ROW_SUM.replace("triton.cdiv(x.shape[2], BLOCK)", "x.shape[2] // BLOCK"))
    assert workbench("check", "--file", ops_file, "--config", "BLOCK=32")[0] == 0
    code, said = workbench("check", "--file", ops_file)
    assert (code, "the last 32 columns" in said) == (1, True)


def test_sweep_saves_json(workbench, ops_file, tmp_path, cache):
    code, said = workbench(
        "sweep", "--file", ops_file, "-c", "BLOCK=32,64", "-c", "tokens=1", "--json", tmp_path / "sweep.json"
    )
    assert (code, "2 configs, 0 rejected" in said) == (0, True)
    (sweep,) = wb.load(tmp_path / "sweep.json")
    assert sorted(sweep.frame.BLOCK) == [32, 64]


def test_bench_saves_json_and_a_figure(workbench, ops_file, tmp_path):
    code, said = workbench(
        "bench", "--file", ops_file, "--no-peers", "--json", tmp_path / "b.json", "--plot", tmp_path / "b.html"
    )
    assert (code, "Timings of row_sum" in said) == (0, True)
    assert len(wb.load(tmp_path / "b.json")[0].timings) == (2 if torch.cuda.is_available() else 0)
    assert "plotly" in (tmp_path / "b.html").read_text()


def test_against_fails_on_a_regression_and_without_a_gpu(workbench, ops_file, tmp_path):
    bench = ["bench", "--file", ops_file, "--no-peers"]
    workbench(*bench, "--json", tmp_path / "old.json")
    ops_file.write_text(ROW_SUM + "    x.is_cuda and torch.cuda._sleep(100_000)\n")
    code, said = workbench(*bench, "--against", tmp_path / "old.json")
    if torch.cuda.is_available():
        assert (code, said.count("Regression: row_sum tiled")) == (1, 2)
    else:
        assert (code, "need a GPU" in said) == (2, True)


def test_audit_fails_on_a_stale_table(workbench, ops_file, tables, cache):
    from workbench.cli._options import selected_ops

    (op,) = selected_ops(None, ops_file)
    wb.sweep(op, tokens=1, BLOCK=64, timer=lambda run, config: 1).export()
    ops_file.write_text(ROW_SUM.replace("first + second", "second + first + 0"))
    code, said = workbench("audit", "--file", ops_file)
    assert (code, "the source of tiled has changed" in said) == (1, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["check", "softmax"], "there is no op 'softmax'"),
        (["check", "sum_reduce", "-i", "cude"], "no implementation 'cude'"),
        (["check", "sum_reduce", "-c", "tokens"], "must look like NAME=VALUE"),
        (["check", "sum_reduce", "-c", "tokens=many"], "tokens is 'many'"),
        (["bench", "sum_reduce", "-c", "rows=1"], "sum_reduce has no rows"),
        (["bench", "-c", "colour=red"], "no op has all of: colour"),
        (["check", "topk_route", "-c", "model=gpt"], "model is 'gpt' but must be one of"),
    ],
)
def test_bad_input_gets_one_clear_line(workbench, args, message):
    code, said = workbench(*args)
    assert (code, message in said) == (2, True)


def test_check_goes_on_after_an_op_that_raises(workbench, ops_file):
    broken = "wb.op(inputs=lambda: dict(x=torch.ones(1)), name='broken')(lambda x: x)"
    first = f"import torch, workbench as wb\nbroken = {broken}\nbroken.impl(lambda x: 1 / 0, name='raises')\n"
    ops_file.write_text(first + ROW_SUM.replace("first + second", "first - second"))
    code, said = workbench("check", "--file", ops_file)
    assert code == 1
    assert "broken could not be checked: ZeroDivisionError" in said
    assert "tiled is wrong" in said

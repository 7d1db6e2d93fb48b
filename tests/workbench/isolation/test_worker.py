import os
import signal
import sys
import time
import types

import pytest
import torch

import workbench as wb
from tests.support import ROOT, ROW_SUM, python, run_cell
from tests.workbench.tuning.fakes import doubling, looked_up, winners
from workbench.isolation import Worker, WorkerKilled


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, signal.SIGHUP])
@pytest.mark.parametrize("call", [1, 14], ids=["first timing", "re-measurement"])
def test_a_config_whose_worker_is_killed_from_outside_still_wins(tmp_path, ending, call):
    def timer(run, config):
        with (tmp_path / config["mode"]).open("ab") as calls:
            calls.write(b".")
            count = calls.tell()
        if (config["mode"], count) == ("best", call):
            os.kill(os.getpid(), ending)
        return {"slow": 9, "best": 1}[config["mode"]]

    sweep = wb.sweep(doubling(["slow", "best"]), timer=timer, store=tmp_path / "store")
    assert (winners(sweep), sweep.rejected) == (["best"], [])


def test_a_config_that_is_killed_every_time_is_not_called_wrong_or_barred(tmp_path):
    impl, timer = doubling(["a", "is killed"]), looked_up({"a": 1})
    for reused in (0, 1):
        sweep = wb.sweep(impl, timer=timer, store=tmp_path / "store")
        assert (sweep.reused, [trial.cause for trial in sweep.rejected]) == (reused, ["killed"])
    with pytest.raises(WorkerKilled, match="SIGKILL"):
        wb.check(impl, config={"mode": "is killed"}, isolate=True)


def test_a_config_that_triton_refuses_is_not_tried_again(tmp_path):
    cell = ROW_SUM.replace("BLOCK=[32, 64, 128]", "num_warps=[4, 3]").replace("BLOCK=64):", "BLOCK=64, num_warps=4):")
    tiled = run_cell(cell.replace("x.shape[2], BLOCK)\n", "x.shape[2], BLOCK, num_warps=num_warps)\n"))["tiled"]
    for reused in (0, 2):
        sweep = wb.sweep(tiled, tokens=1, thorough=False, store=tmp_path / "store")
        assert (sweep.reused, [trial.cause for trial in sweep.rejected]) == (reused, ["compile error"])


def test_a_sweep_works_after_the_notebook_is_reset(tmp_path):
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%reset -f")
cell = "import workbench as wb; from tests.workbench.tuning.fakes import doubling\\n"
shell.run_cell(cell + "print(len(wb.sweep(doubling('ab'), store={str(tmp_path / "store")!r}).trials))").raise_error()
"""
    assert python("-c", script, cwd=ROOT).stdout.split() == ["2"]


class _Importer:
    def imported(self, file):
        sys.modules["launcher_module"] = types.SimpleNamespace(__file__=str(file))
        return os.getpid()


@pytest.mark.parametrize(("name", "is_kept"), [("cache/a/b.so", True), ("cache/a/b.py", False), ("own/a/b.so", False)])
def test_a_worker_is_replaced_after_an_edit_but_not_after_triton_builds(tmp_path, monkeypatch, name, is_kept):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (file := tmp_path / name).parent.mkdir(parents=True)
    file.touch()
    with Worker(_Importer()) as worker:
        first = worker.call("imported", file)
    os.utime(file, (time.time() + 1,) * 2)
    with Worker(_Importer()) as worker:
        assert (worker.call("imported", file) == first) == is_kept


class _Device:
    def chosen(self):
        return torch.cuda.current_device()


@pytest.mark.gpu
def test_the_worker_uses_the_gpu_that_the_notebook_chose(monkeypatch):
    count = torch.cuda.device_count()
    for index in reversed(range(count)):
        with torch.cuda.device(index), Worker(_Device()) as worker:
            assert worker.call("chosen") == index
    # With a single GPU, only asking for one that is missing shows that the choice arrives.
    torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: count)
    with pytest.raises(RuntimeError, match="invalid device ordinal"), Worker(_Device()) as worker:
        worker.call("chosen")

import json
import os
import signal

import pytest

import workbench as wb
from tests.support import ROOT
from tests.workbench.tuning.fakes import doubling, winners

pytestmark = pytest.mark.no_gpu


@pytest.fixture
def cluster(monkeypatch):
    """Two CPU workers, on loopback alone."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for a cluster on loopback
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    ray = pytest.importorskip("ray", reason="the ray extra is not installed")
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=10**8,
        _node_ip_address="127.0.0.1",
    )
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    yield
    ray.shutdown()


def test_a_sweep_outlives_a_killed_ray_worker(cluster, store, tmp_path):
    log, killed = tmp_path / "measured", tmp_path / "killed"

    def timer(run, config):
        import multiprocessing

        ray_worker, size = multiprocessing.parent_process().pid, len(run.keywords["x"])
        with log.open("a") as file:
            print(size, config["mode"], ray_worker, file=file)
        tried = {line.split()[1] for line in log.read_text().splitlines() if line.startswith("2 ")}
        if size == 2 and len(tried) == 3 and not killed.exists():
            killed.write_text(str(ray_worker))
            os.kill(ray_worker, signal.SIGKILL)
        return 10 if config["mode"] == "abcd"[size] else 20

    impl = doubling("abcd", sizes=[1, 2, 3])
    sweep = wb.sweep(impl, timer=timer, store=store, ray=True)
    assert (winners(sweep), sweep.rejected) == (["b", "c", "d"], [])

    workers = {size: {line.split()[2] for line in log.read_text().splitlines() if line[0] == size} for size in "123"}
    assert [len(pids) for pids in workers.values()] == [1, 2, 1]
    assert killed.read_text() in workers["2"]
    assert workers["1"] != workers["2"]
    kinds = [json.loads(line)["record"]["kind"] for line in store.read_text().splitlines()]
    assert kinds.count("trial") == 12
    assert wb.sweep(impl, timer=timer, store=store).reused == 12


def test_a_sweep_on_ray_needs_a_cluster(store):
    pytest.importorskip("ray", reason="the ray extra is not installed")
    with pytest.raises(RuntimeError, match=r"call ray\.init"):
        wb.sweep(doubling("a"), store=store, ray=True)

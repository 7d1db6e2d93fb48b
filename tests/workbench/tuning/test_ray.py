import json
import os
import signal

import pytest

import workbench as wb
from tests.support import ROOT, python
from tests.workbench.tuning.fakes import doubling, looked_up, winners
from workbench.tuning import _ray

pytestmark = pytest.mark.no_gpu


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for a cluster on loopback
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    return pytest.importorskip("ray", reason="the ray extra is not installed")


@pytest.fixture
def cluster(ray):
    """Two CPU workers, on loopback alone."""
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
    with pytest.warns(UserWarning, match="has no GPU, so the sweep runs on its CPUs"):
        sweep = wb.sweep(impl, timer=timer, store=store, ray=True)
    assert (winners(sweep), sweep.rejected) == (["b", "c", "d"], [])

    workers = {size: {line.split()[2] for line in log.read_text().splitlines() if line[0] == size} for size in "123"}
    assert [len(pids) for pids in workers.values()] == [1, 2, 1]
    assert killed.read_text() in workers["2"]
    assert workers["1"] != workers["2"]
    kinds = [json.loads(line)["record"]["kind"] for line in store.read_text().splitlines()]
    assert kinds.count("trial") == 12
    assert wb.sweep(impl, timer=timer, store=store).reused == 12


def test_a_local_search_finds_each_cases_best_on_ray(cluster, store):
    timer = looked_up({"a": {1: 9, 2: 9}, "b": {1: 1, 2: 5}, "c": {1: 5, 2: 1}})
    sweep = wb.sweep(doubling("abc", sizes=[1, 2]), search="local", timer=timer, store=store, ray="cpu")
    assert (sweep.search, winners(sweep)) == ("local", ["b", "c"])


def test_a_cluster_that_can_scale_up_to_gpus_is_asked_for_them(cluster, ray):
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
    from ray.experimental.internal_kv import _internal_kv_put

    assert [_ray._workers(ray, wanted) for wanted in ("cpu", "gpu")] == [(2, 0), (1, 1)]
    # This is what an autoscaler reports, here with none of its GPU nodes running.
    config = ClusterConfig(node_group_configs=[NodeGroupConfig(resources={"GPU": 2}, max_count=3)])
    key, namespace = ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE
    _internal_kv_put(key, config.SerializeToString(), namespace=namespace)
    assert [_ray._workers(ray, wanted) for wanted in (True, "cpu")] == [(6, 1), (2, 0)]


def test_a_sweep_through_ray_client(ray, store):
    script = f"""
import socket, ray, workbench as wb
from ray._private.client_mode_hook import disable_client_hook
from ray.util.client.server.server import serve
from tests.workbench.tuning.fakes import doubling, looked_up, winners

options = dict(include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")

def start_cluster(*_, **__):
    with disable_client_hook():
        if not ray.is_initialized():
            ray.init("local", num_cpus=1, **options)

with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
server = serve("127.0.0.1", port, start_cluster)
with ray.init(f"ray://127.0.0.1:{{port}}"):
    print(winners(wb.sweep(doubling("ab"), timer=looked_up(dict(a=2, b=1)), store={str(store)!r}, ray="cpu")))
server.stop(0)
"""
    assert python("-c", script, cwd=ROOT, timeout=300).stdout.splitlines()[-1] == "['b']"


def test_a_sweep_on_ray_needs_a_cluster(store):
    pytest.importorskip("ray", reason="the ray extra is not installed")
    with pytest.raises(RuntimeError, match=r"call ray\.init"):
        wb.sweep(doubling("a"), store=store, ray=True)

import os
import shutil
from multiprocessing import forkserver

import pytest
import torch
from hypothesis import HealthCheck, settings

from serving_kernels import runtime

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # there is already a worker for each core


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch sees none")
    if item.get_closest_marker("no_gpu") and torch.cuda.is_available():
        pytest.skip("covers a machine without a GPU, and this one has one")


def pytest_runtest_teardown(item):
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # some tests take gigabytes, and workers share the GPU


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Neither read nor change the developer's caches and tables."""
    os.environ["SERVING_KERNELS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SERVING_KERNELS_TABLES"] = str(tmp_path_factory.mktemp("tables"))
    os.environ.pop("WORKBENCH_RECORD", None)


@pytest.fixture(scope="session", autouse=True)
def _quick_workers(_own_folders):
    """Meta tensors and dispatch modes import Dynamo, which would take seconds in each of hundreds of workers.

    With a GPU, the fork server is left as users have it, since an import that started CUDA there would break them all.
    """
    if not torch.cuda.is_available():
        forkserver.set_forkserver_preload(["workbench.isolation._preload", "torch._dynamo", "ml_dtypes"])
        forkserver.ensure_running()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _emulated(request, monkeypatch):
    if is_emulated := request.node.get_closest_marker("emulated"):
        if not shutil.which("g++"):
            pytest.skip("runs CUDA source on the CPU, which needs g++")
        from tests.emulator import emulate

        emulate(monkeypatch)
    yield
    if is_emulated:
        runtime.reload_tables()  # or later tests would meet its cached launches


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """An empty folder for the user's tuned tables."""
    monkeypatch.setenv("SERVING_KERNELS_TABLES", str(tmp_path / "tables"))
    runtime.reload_tables()
    yield tmp_path / "tables"
    runtime.reload_tables()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty kernel cache."""
    monkeypatch.setenv("SERVING_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"

import pytest

from workbench.commands import _compare
from workbench.common import Machine


class Clock:
    """Moves only when a step spends time, so tests know every sample."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def spend(self, microseconds):
        self.now += microseconds / 1e6


@pytest.fixture
def clock(monkeypatch):
    """The commands measure with it, as if there were a GPU."""
    clock = Clock()
    monkeypatch.setattr(_compare, "_clock", lambda: clock)
    monkeypatch.setattr(_compare, "this_machine", lambda: Machine("GPU", "sm_90", {"torch": "2"}, "2030-01-01"))
    return clock


@pytest.fixture
def lose_the_gpu(monkeypatch, tmp_path):
    """Results are recorded until this is called, and after that only looked up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_RECORD", "recorded")
    return lambda: monkeypatch.setattr(_compare, "_clock", lambda: None)

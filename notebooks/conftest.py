"""What `pytest --nbval` compares: verdicts, example values and shown source, but no timings, pictures or widgets."""

import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

# The kernels inherit this. A first download of the tokenizer would otherwise add outputs.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

_HERE = Path(__file__).parent

collect_ignore = ["my_ops"]  # the reader's own work, from notebook 7

_NOT_COMPARED = (
    "stderr",
    "text/html",
    "application/vnd.plotly.v1+json",
    "application/vnd.jupyter.widget-view+json",
    "application/vnd.jupyter.widget-state+json",
)

_REWRITES = {
    # A result's first line is its verdict. The rest says where it ran and how long it took.
    r"(?ms)^((?:Check|Timings|Sweep|Trace|Assembly|Assembly diff|Tuner|Graphs|Profile|Comparison) of [^\n]*).*": r"\1",
    # Without a GPU, a check's verdict also lists what was only compiled.
    r"(?m)^(Check of .*: no mismatch) in .*": r"\1",
    # A CPU and a GPU draw different random inputs. The place, count and pattern of the errors remain.
    r"(is wrong: \S+?\[[\d, ]*\]) is \S+ but should be \S+;": r"\1;",
    # Where rounding is the cause, a CPU and a GPU also differ in which elements are wrong.
    r"(is wrong: )[^\n]* elements are wrong(\. (?:The errors are like|Each is one step))": r"\1\2",
    # The interpreter stops a stray store, and on a GPU it lands in a guard band.
    r"(is wrong: )(?:out of bounds: program|\d+ elements outside) .*": r"\1out of bounds",
    # NVRTC's wording differs between its releases.
    r"((?:kernel|cell)\.cu\(\d+\): error):.*": r"\1",
}


def pytest_collectstart(collector: Any) -> None:
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += _NOT_COMPARED
        collector.sanitize_patterns.update(_REWRITES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: Any) -> Generator[None, None, None]:
    """Starts each lesson in an empty folder, so that it neither finds nor changes the reader's files."""
    if not hasattr(item, "raise_cell_error") or item.path.parent != _HERE:
        return (yield)
    from nbval.plugin import RunningKernel

    def start_elsewhere(name: str, **options: Any) -> RunningKernel:
        folder = tempfile.TemporaryDirectory()
        item.config.add_cleanup(folder.cleanup)
        Path(folder.name, "recorded").symlink_to(_HERE / "recorded")
        return RunningKernel(name, **options | {"cwd": folder.name})

    with mock.patch("nbval.plugin.RunningKernel", start_elsewhere):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    """Fails a cell that the kernel says has failed. nbval sees only tracebacks, and a misused magic shows none."""
    if not hasattr(item, "raise_cell_error"):
        return (yield)
    kernel, replies = item.parent.kernel, []
    receive = kernel.get_message

    def get_message(stream: str, timeout: float | None = None) -> Any:
        message = receive(stream, timeout=timeout)
        if message["msg_type"] == "execute_reply":
            replies.append(message["content"])
        return message

    with mock.patch.object(kernel, "get_message", get_message):
        yield
    reply = replies[-1] if replies else {"status": "ok"}  # there is none after a timeout
    if reply["status"] != "ok" and not item.options["check_exception"]:
        item.raise_cell_error("Cell execution failed", f"{reply.get('ename')}: {reply.get('evalue')}")

import dataclasses

import pytest
import torch

import workbench as wb
from tests.support import ROW_SUM, python, run_cell
from tests.workbench.profiling.planted import PLANTED, RECORDED
from workbench.declaring import timed_source
from workbench.profiling import run_profile

# What bounds each planted kernel, and words from the source line that is to blame.
EXPECTED = {
    "coalesced": ("memory bandwidth", None),
    "uncoalesced": ("uncoalesced accesses", "tl.load(x + offsets)"),
    "small_grid": ("a small grid", None),
    "low_occupancy": ("low occupancy", None),
    "bank_conflicts": ("bank conflicts", "tile[threadIdx.x][row]"),
    "padded": ("memory bandwidth", None),
    "spills": ("register spills", None),
    "in_registers": ("memory bandwidth", None),
    "cublas": ("the tensor cores", None),
    "arithmetic": ("instruction throughput", None),
    "tiny": ("launch latency", None),
}


@pytest.fixture(scope="module")
def recorded():
    return dict(zip(PLANTED, wb.load(RECORDED), strict=True))


@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.parametrize("live", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["recorded", "live"])
def test_the_sentence_names_the_planted_cause(recorded, name, live):
    impl, case = PLANTED[name]
    try:
        profile = wb.profile(impl, **case) if live else recorded[name]
    except (FileNotFoundError, PermissionError) as error:
        pytest.skip(str(error))
    bound, line = EXPECTED[name]
    assert profile.bound == bound
    assert repr(profile).splitlines()[1].startswith(profile.verdict)
    assert line is None or line in profile.verdict
    assert any(each.file for each in profile._longest.lines) == (name != "cublas") or name == "tiny"


def test_the_page_has_throughput_occupancy_and_stalls_by_line(recorded):
    text = repr(recorded["low_occupancy"])
    assert "of a possible 6%, limited by its shared memory" in text
    assert any("out[i] = x[i]" in line and "a load from global" in line for line in text.splitlines())
    assert "% of peak" in text
    assert "row &lt; 32" in recorded["bank_conflicts"]._repr_html_()


def test_the_longest_of_several_kernels_gives_the_answer(recorded):
    kernels = [*recorded["tiny"].kernels, *recorded["spills"].kernels]
    profile = dataclasses.replace(recorded["tiny"], kernels=kernels)
    assert profile.bound == "register spills"
    assert repr(profile).index("register spills") < repr(profile).index("launch latency")


@pytest.mark.no_gpu
def test_without_a_gpu_only_a_recording_of_the_same_source_and_config_is_shown(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiled = run_cell(ROW_SUM)["tiled"]
    subject = {"op": "row_sum", "impl": "tiled", "case": {"tokens": 1, "hidden": 96}, "config": {"BLOCK": 64}}
    dataclasses.replace(recorded["spills"], **subject, source=timed_source(tiled)).save("recorded/profile.json")
    assert (wb.profile(tiled).bound, "Recorded on NVIDIA" in repr(wb.profile(tiled))) == ("register spills", True)
    edited = run_cell(ROW_SUM.replace("first + second", "second + first"))["tiled"]
    for other in (wb.profile(edited), wb.profile(tiled, BLOCK=32), wb.profile(tiled, tokens=3)):
        assert (other.bound, "A profile needs a GPU" in repr(other)) == ("", True)
    done = python("-m", "workbench", "profile", "sum_reduce", check=False)
    assert (done.returncode, "this machine has no GPU" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (None, FileNotFoundError, "install Nsight Compute"),
        ("echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1", PermissionError, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("echo '==ERROR== a driver resource was unavailable'; exit 9", OSError, "resource was unavailable"),
        ("exit 0", ValueError, "launched no kernel"),
    ],
)
def test_a_profiler_that_cannot_run_says_why(tmp_path, monkeypatch, script, error, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    if script:
        (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ncu").chmod(0o755)
    with pytest.raises(error, match=message):
        run_profile(run_cell(ROW_SUM)["tiled"], {"tokens": 1}, {})

"""Run one call under Nsight Compute, in a process of its own, and keep the report."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from serving_kernels.runtime import NoGpuError
from serving_kernels.tooling import autotuning

from ..common import Machine, this_arch, this_machine, toolkit_program
from ..declaring import Case, Config, Impl, Op, chosen_config, make_inputs, plain, timed_source
from ..disassembly import Kernel, assemble
from ..isolation import Settings, dumps, loads, raise_if_cancelled
from ._report import read_report
from ._result import Profile

_SECTIONS = ["SpeedOfLight", "ComputeWorkloadAnalysis", "Occupancy", "LaunchStats", "WarpStateStats", "SourceCounters"]
_TIMEOUT = 600

HOW_TO_INSTALL = "install Nsight Compute, which comes with the CUDA toolkit and is conda-forge's nsight-compute"
_NO_PERMISSION = (
    "this user may not read the GPU's performance counters. Run as root, or in a container with --cap-add=SYS_ADMIN, "
    "or have an administrator load the driver with `options nvidia NVreg_RestrictProfilingToAdminUsers=0`"
)


def require_profiler() -> str:
    if not torch.cuda.is_available():
        raise NoGpuError("a profile reads the GPU's counters, and this machine has no GPU")
    if (program := toolkit_program("ncu")) is None:
        raise FileNotFoundError(f"ncu is not on PATH or in $CUDA_HOME/bin: {HOW_TO_INSTALL}")
    return program


def run_profile(impl: Impl, case: Case, config: Config, cache: str | None = None) -> Profile:
    """By default L2 is left warm if the op has a producer, and otherwise the op's `cache` decides."""
    cache = cache or default_cache(impl.op)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "call.ncu-rep"
        machine, config, known = _run_under_profiler(impl, case, config, cache, report)
        kernels = read_report(report, known)
    return Profile(impl.op.name, impl.name, machine, plain(case), plain(config), cache, timed_source(impl), kernels)


def default_cache(op: Op) -> str:
    return op.cache if op.producer is None else "warm"


def _run_under_profiler(
    impl: Impl, case: Case, config: Config, cache: str, report: Path
) -> tuple[Machine, Config, list[Kernel]]:
    """Write `report`. Also returns the whole config that ran, and the code of the kernels that we can disassemble."""
    command = [require_profiler(), "--profile-from-start=off", f"--export={report}"]
    command += [f"--section={section}" for section in _SECTIONS]
    # By default ncu slows the GPU to its base clock, for every user of it.
    command += ["--clock-control=none", f"--cache-control={'all' if cache == 'cold' else 'none'}"]
    job = report.with_suffix(".job")
    job.write_bytes(dumps((Settings.current(), impl, case, config)))
    status, output = _run([*command, sys.executable, "-c", f"from {__name__} import _run_job; _run_job({str(job)!r})"])
    if "ERR_NVGPUCTRPERM" in output:
        raise PermissionError(_NO_PERMISSION)
    if status:
        lines = [line for line in output.splitlines() if not line.startswith("==PROF==")]
        raise ProfilerError("\n".join([f"Nsight Compute could not profile {impl.name}:", *lines[-12:]]))
    if not report.exists():
        raise ValueError(f"{impl.name} launched no kernel on this case, so there is nothing to profile")
    return loads(job.read_bytes())


def _run(command: list[str]) -> tuple[int, str]:
    """Killing ncu alone would leave a kernel that hangs running in its child, so they get a process group."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, env=environment, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
    ) as process:  # fmt: skip
        try:
            for _second in range(_TIMEOUT):
                raise_if_cancelled()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=1)
                    return process.returncode, output
            raise TimeoutError(f"Nsight Compute did not finish within {_TIMEOUT} s")
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise


class ProfilerError(OSError):
    """Nsight Compute failed, for example because another program is using the GPU's counters."""


def _run_job(path: str) -> None:
    settings, impl, case, config = loads(Path(path).read_bytes())
    settings.apply()
    config = impl._incumbent(make_inputs(impl.op, case)) | config
    launch = functools.partial(impl._launcher(), **config)
    with autotuning() as launches:  # the first call compiles and tunes
        launch(**make_inputs(impl.op, case))
    inputs = make_inputs(impl.op, case)  # last, so that they are in L2
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        launch(**inputs)
        torch.cuda.synchronize()
    kernels: list[Kernel] = []
    with contextlib.suppress(Exception):  # torch's own kernels and prebuilt ones have no source here
        kernels += assemble(impl, case, config, this_arch(), lambda: chosen_config(launches)).kernels
    Path(path).write_bytes(dumps((this_machine(), config | chosen_config(launches), kernels)))

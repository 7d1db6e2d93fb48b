"""Run the cases under NVIDIA's compute-sanitizer, which finds stray reads and races even if the results are right."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from serving_kernels.runtime import NoGpuError

from ..common import toolkit_program
from ..declaring import Case, Config, Unsupported, plain
from ..isolation import Settings, dumps, loads
from ._checker import Checker
from ._mismatch import Mismatch

TOOLS = ("memcheck", "racecheck", "synccheck")
_ERROR_EXIT_CODE = 86
_RUN_MARKER = "workbench runs "


def find_sanitizer() -> str | None:
    return toolkit_program("compute-sanitizer")


def require_sanitizer(tool: str) -> str:
    if tool not in TOOLS:
        raise ValueError(f"sanitize is {tool!r} but must be True or one of {', '.join(TOOLS)}")
    if not torch.cuda.is_available():
        raise NoGpuError("compute-sanitizer needs a GPU, and this machine has none")
    if (program := find_sanitizer()) is None:
        raise FileNotFoundError("compute-sanitizer is not on PATH or in $CUDA_HOME/bin: install the CUDA toolkit")
    return program


def run_sanitizer(checker: Checker, cases: list[Case], config: Config, tool: str) -> None:
    command = [require_sanitizer(tool), f"--tool={tool}", f"--error-exitcode={_ERROR_EXIT_CODE}", "--show-backtrace=no"]
    command += ["--kernel-name-exclude", "kns=_ZN2at"]  # torch's own kernels, which only make the inputs
    if tool == "memcheck":
        command += ["--padding=256", "--report-api-errors=no"]
    # Without torch's caching allocator each tensor is a separate allocation, whose bounds the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.NamedTemporaryFile() as job:
        job.write(dumps((Settings.current(), checker, cases, config)))
        job.flush()
        script = f"from {__name__} import _run_job; _run_job({job.name!r})"
        done = subprocess.run(
            [*command, sys.executable, "-c", script],
            env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False,
        )  # fmt: skip
    if done.returncode:
        raise _failure(done.stdout, tool, checker, cases, config)


def _failure(output: str, tool: str, checker: Checker, cases: list[Case], config: Config) -> Exception:
    for section in output.split(_RUN_MARKER)[1:]:
        running, *lines = section.splitlines()
        report = [line.lstrip("= ") for line in lines if line.startswith("=====") and "SUMMARY" not in line]
        if any(report):
            position, name = running.split(" ", 1)
            problem = "\n".join([f"compute-sanitizer ({tool}) reports:", *report[:6]])
            return Mismatch(problem, impl=name, case=plain(cases[int(position)]), config=plain(config), variant=tool)
    return RuntimeError(f"compute-sanitizer could not run the cases:\n{output[-2000:]}")


def _run_job(path: str) -> None:
    settings, checker, cases, config = loads(Path(path).read_bytes())
    settings.apply()
    impls = [impl for impl in checker.impls.values() if not impl._missing()]
    for position, case in enumerate(cases):
        for impl in impls:
            inputs = checker.inputs(case)
            print(f"{_RUN_MARKER}{position} {impl.name}", flush=True)
            with contextlib.suppress(Unsupported):
                impl.function(**inputs, **impl._incumbent(inputs) | config)
            torch.cuda.synchronize()

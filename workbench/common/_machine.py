"""The GPU and the library versions that a result was measured with."""

import contextlib
import datetime
import importlib.metadata
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from serving_kernels import runtime
from serving_kernels.tooling import compiler_version

# Kernels are compiled for this architecture on a machine without a GPU.
DEFAULT_ARCH = "sm_90"


@dataclass(frozen=True)
class Machine:
    """The GPU, library versions and date of a measurement. `card` is the GPU's name, or None without a GPU."""

    card: str | None
    arch: str
    versions: dict[str, str]
    date: str

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.card or 'a CPU'} ({versions}), {self.date}"


def this_arch() -> str:
    """The architecture that kernels are compiled for on this machine."""
    return f"sm_{runtime.capability('cuda')}" if torch.cuda.is_available() else DEFAULT_ARCH


def this_machine() -> Machine:
    import triton

    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    with contextlib.suppress(ImportError, RuntimeError):  # Triton kernels need no NVRTC
        versions["NVRTC"] = compiler_version().split()[1].rstrip(",")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return Machine(gpu, this_arch(), versions, datetime.date.today().isoformat())


def version_of(module: str) -> str:
    package = importlib.import_module(module.partition(".")[0])
    if version := getattr(package, "__version__", None):
        return str(version)
    names = importlib.metadata.packages_distributions().get(package.__name__)
    return importlib.metadata.version(names[0]) if names else "unknown"


def toolkit_program(name: str) -> str | None:
    """The path of one of the CUDA toolkit's programs, if it is installed."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    return shutil.which(name) or shutil.which(name, path=toolkit)

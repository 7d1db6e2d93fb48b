"""The checks of `workbench doctor`: what this machine can do, and how to get what is missing."""

import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import serving_kernels as sk

from ..builtin_ops import BuiltinOps
from ..checking import find_sanitizer
from ..common import DEFAULT_ARCH, this_arch, version_of
from ..declaring import meta_inputs
from ..profiling import HOW_TO_INSTALL, require_profiler

_PEER_PACKAGES = {"sgl_kernel": "sglang-kernel", "flashinfer": "flashinfer-python", "humming": "humming-kernels"}
_REINSTALL = "install the workbench again with its dependencies"
_INSTALL_NVRTC = "pip install cuda-bindings nvidia-cuda-nvrtc"


@dataclass(frozen=True)
class Capability:
    """The outcome of one check. `remedy` applies if it does not work. A `required` one means a broken installation."""

    name: str
    works: bool
    detail: str
    remedy: str
    required: bool = False


def _attempt(name: str, probe: Callable[[], str], remedy: str, required: bool = False) -> Capability:
    try:
        return Capability(name, True, probe(), remedy, required)
    except importlib.metadata.PackageNotFoundError:
        return Capability(name, False, "not installed", remedy, required)
    except Exception as error:
        return Capability(name, False, str(error).partition("\n")[0], remedy, required)


def _sum_ones(backend: str, device: str) -> None:
    total = sk.sum_reduce(torch.ones(1, 2, 8, device=device), backend=backend)
    if device != "meta" and total.tolist() != [[2.0] * 8]:
        raise RuntimeError(f"a test kernel gave {total.tolist()}")


def _interpreter() -> str:
    _sum_ones("triton", "cpu")
    return f"Triton {version_of('triton')}, torch {torch.__version__}"


def _compiler(backend: str) -> str:
    with sk.runtime.compile_only(DEFAULT_ARCH):
        _sum_ones(backend, "meta")
    return f"compiles for {DEFAULT_ARCH}"


def _gpu() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA")
    for backend in ("triton", "cuda"):
        _sum_ones(backend, "cuda")
    return f"{torch.cuda.get_device_name()}, sm_{sk.runtime.capability('cuda')}"


def _tables() -> str:
    arch = this_arch()
    untuned = []
    for op in BuiltinOps().values():
        case = op.table_case(**meta_inputs(op, op.cases[0])) if op.table_case else op.cases[0]
        if sk.runtime.tuned_choice(op.name, arch, case) is None:
            untuned.append(op.name)
    if untuned:
        raise RuntimeError(f"none on {arch} for {', '.join(untuned)}, which use default configs")
    return f"every op has one for {arch}; yours go in {sk.runtime.tables_dir()}"


def _cache() -> str:
    folder = sk.runtime.cache_dir()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise RuntimeError(f"{folder} cannot be written")
    return str(folder)


def _sanitizer() -> str:
    if (program := find_sanitizer()) is None:
        raise RuntimeError("not found")
    return program


def _peers() -> Iterator[Capability]:
    packages: dict[str, str | None] = {}
    for op in BuiltinOps().values():
        for peer in op:
            if peer.requires:
                package = peer.requires.partition(".")[0]
                packages[package] = packages.get(package) or peer._missing()
    for package, missing in packages.items():
        remedy = f"pip install {_PEER_PACKAGES.get(package, package)}, in a release built for your torch and GPU"
        yield Capability(f"peer {package}", not missing, missing or version_of(package), remedy)


def capabilities() -> Iterator[Capability]:
    yield _attempt("run Triton on the CPU", _interpreter, _REINSTALL, required=True)
    yield _attempt("compile Triton", lambda: _compiler("triton"), _REINSTALL, required=True)
    yield _attempt("compile CUDA C++", lambda: _compiler("cuda"), _INSTALL_NVRTC, required=True)
    if shutil.which("nvidia-smi"):
        remedy = "install a CUDA build of torch that suits the driver"
    else:
        remedy = "use an NVIDIA GPU, with a CUDA build of torch"
    yield _attempt("run and time on a GPU", _gpu, f"{remedy}; until then, recorded timings are shown")
    yield _attempt("tuned tables", _tables, "workbench sweep --export")
    yield _attempt("kernel cache", _cache, "set SERVING_KERNELS_CACHE to a folder that can be written")
    yield _attempt("JupyterLab", lambda: importlib.metadata.version("jupyterlab"), "pip install jupyterlab")
    yield _attempt("compute-sanitizer", _sanitizer, "install the CUDA toolkit, and set CUDA_HOME")
    yield _attempt("profile", require_profiler, f"on a machine with a GPU, {HOW_TO_INSTALL}")
    yield _attempt("sweeps on Ray", lambda: importlib.metadata.version("ray"), "pip install ray")
    yield from _peers()

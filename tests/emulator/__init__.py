"""Run our CUDA kernels on the CPU, so that their logic is tested on machines without a GPU.

The C++ compiler builds the kernel's own source against the intrinsics.cuh below this folder. Blocks run one after
another, and a block's threads take turns at each barrier or warp-wide instruction. That shows wrong results,
divergent barriers and misaligned packs, but says nothing of speed, rounding in the approximate instructions, or
races between blocks.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from serving_kernels.runtime import CudaKernel, reload_tables
from serving_kernels.runtime.cuda import _kernel
from serving_kernels.runtime.dispatch import _backends
from serving_kernels.runtime.target import Launch, recording

_HERE = Path(__file__).parent
_PACKAGE = Path(_backends.__file__).parents[2]
_ERRORS = {1: "a barrier or warp-wide instruction that some threads never reach", 2: "a misaligned load or store"}


def _build(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-fno-gnu-unique", "-ffp-contract=off", *options]
        command += [f"-I{_HERE}", f"-I{_PACKAGE}", "-xc++", "-", "-o", library]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert not done.returncode, done.stderr
        return ctypes.CDLL(str(library))


@functools.cache
def _scheduler():
    return _build((_HERE / "scheduler.cpp").read_text(), "-O2")


@functools.cache
def _library(source, name, macros):
    defines = "".join(f"#define {macro}\n" for macro in macros)
    return _build(f"{defines}{source}\nEXPORT_KERNEL({name})", "-fsanitize=alignment")


def _launch(kernel, grid, block, *args, defines=None, dependent=False):
    library = _library(kernel.source, kernel.name, _kernel._macros(defines))
    words = (ctypes.c_uint64 * len(args))(*map(_word, args))
    assert library.parameter_count() == len(args)
    assert 1 <= block <= 1024
    tensors = {position: arg for position, arg in enumerate(args) if hasattr(arg, "data_ptr")}
    positions = list(tensors)

    def start(places, addresses):
        for position, place in zip(positions, places, strict=True):
            words[position] = addresses[place]
        error = _scheduler().run_grid(library.run_thread, words, grid, block)
        assert not error, f"{kernel.name} has {_ERRORS[error]}"

    start(positions, list(words))
    if (launches := recording.get()) is not None:
        launches.append(Launch(list(tensors.values()), lambda places: functools.partial(start, places)))


def _word(value):
    if isinstance(value, float):
        return int.from_bytes(bytes(ctypes.c_float(value)), "little")
    return value.data_ptr() if hasattr(value, "data_ptr") else int(value or 0)


def emulate(monkeypatch):
    """Until the patch is undone, `backend="cuda"` takes CPU tensors."""
    monkeypatch.setattr(CudaKernel, "launch", _launch)
    monkeypatch.setattr(_backends, "capability", lambda device: 80)
    reload_tables()  # which empties the launch cache

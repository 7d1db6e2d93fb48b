"""The target of a launch: a real GPU, the interpreter, or an architecture that kernels are only compiled for."""

import functools
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class NoGpuError(RuntimeError):
    """Raised when a call needs a GPU, but its tensors are not on one or the machine has none."""


@dataclass(frozen=True)
class Listing:
    """A kernel's code at each stage of compilation. `sources` holds the user's own files, by name and line number."""

    symbol: str
    cubin: bytes
    ptx: str
    sources: dict[str, dict[int, str]]
    ttir: str = ""
    ttgir: str = ""


@dataclass(frozen=True)
class Compiled:
    """One compiled kernel: its `name`, the `arch` that it was compiled for, and its machine code, `cubin`."""

    name: str
    arch: str
    cubin: bytes = field(repr=False)
    # The listing is built on demand, since that can cost a second compilation.
    _listing: Callable[[], Listing] | None = field(default=None, repr=False, compare=False, kw_only=True)
    _launch_shared_bytes: int = field(default=0, repr=False, compare=False, kw_only=True)
    _threads: int = field(default=0, repr=False, compare=False, kw_only=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.name, self.arch, self.cubin)  # a Triton kernel does not pickle


@dataclass
class DryRun:
    """Collects what the launches inside `compile_only` would have run."""

    capability: int
    compiled: list[Compiled] = field(default_factory=list)


dry_run: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)

# Repeats a launch, given the addresses of all the tensors of a call.
Start = Callable[[list[int]], None]


class Launch(NamedTuple):
    """A launch recorded by the launch cache. `prepare` takes the index of each of `tensors` among a call's tensors."""

    tensors: Sequence[torch.Tensor]
    prepare: Callable[[list[int]], Start]
    is_repeatable: bool = True


# While the launch cache records a call, each launch adds itself to this list.
recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def parse_arch(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d{2,3})", arch) if isinstance(arch, str) else None
    if match is None:
        raise ValueError(f"arch is {arch!r} but must look like 'sm_90'")
    return int(match[1])


@functools.cache
def _gpu_capability(index: int) -> int:
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


def capability(device: torch.device | str) -> int:
    """Return the compute capability that a launch on `device` is compiled for: 90 on Hopper, 0 on a CPU.

    Inside `compile_only`, the result is the capability of its `arch`, whatever the device.
    """
    if (run := dry_run.get()) is not None:
        return run.capability
    if not isinstance(device, torch.device):
        device = torch.device(device)
    if device.type != "cuda":
        return 0
    return _gpu_capability(torch.cuda.current_device() if device.index is None else device.index)

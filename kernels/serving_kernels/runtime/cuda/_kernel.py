"""A CUDA C++ kernel that takes torch tensors and compiles at first use."""

import functools
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..target import Compiled, Launch, NoGpuError, capability, dry_run, parse_arch, recording
from . import _cache, _headers, _parameters
from ._listing import compiled_cuda
from ._nvrtc import Binary, Program

Define = int | float | str | torch.dtype
Shape = int | Sequence[int]

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 64)

_converter = functools.cache(_parameters.Converter)


class CompileWarning(UserWarning):
    """NVRTC compiled a kernel, but warned about its source."""


class CudaKernel:
    """A CUDA C++ kernel, the `__global__` function `name` in `source`, which compiles at first use.

    Each set of `defines` is compiled once and cached. `headers` maps the names in `#include "..."` lines to their
    text. CUDA's own headers, libcu++, CUB and the standard integer and math headers are always available. `options`
    go to NVRTC, `-I<folder>` included, and `filename` appears in its messages. Its warnings are `CompileWarning`s.
    """

    def __init__(
        self,
        source: str,
        name: str,
        *,
        headers: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
        filename: str | None = None,
    ) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source is {type(source).__name__} but must be text; see CudaKernel.from_file")
        if isinstance(options, str):
            raise TypeError(f"options is a string but must be a list, such as [{options!r}]")
        self.source, self.name = source, name
        self._headers = tuple(sorted((headers or {}).items()))
        self._options = tuple(options)
        self._filename = filename or "kernel.cu"
        _reject_external_includes([source, *(text for _, text in self._headers)], self._options)
        self._included = self._hash_included()
        self._binaries: dict[tuple, Binary] = {}
        self._functions: dict[tuple, Any] = {}

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], name: str, **options: Any) -> "CudaKernel":
        """Create a kernel from the source file at `path`. `options` are the constructor's keyword arguments."""
        return cls(Path(path).read_text(encoding="utf-8-sig"), name, filename=Path(path).name, **options)

    def __repr__(self) -> str:
        return f"CudaKernel({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_binaries": {}, "_functions": {}}

    def compile(self, arch: str = "sm_90", *, defines: Mapping[str, Define] | None = None) -> Compiled:
        """Compile the kernel for `arch`, or load it from the cache, and return its machine code. No GPU is needed."""
        target = parse_arch(arch)
        return compiled_cuda(self.name, target, self._binary(target, _macros(defines)))

    def launch(
        self,
        grid: Shape,
        block: Shape,
        *args: Any,
        defines: Mapping[str, Define] | None = None,
        shared_bytes: int = 0,
        dependent: bool = False,
    ) -> None:
        """Launch the kernel on its tensors' GPU and on torch's current stream. An empty grid launches nothing.

        `args` are checked against the kernel's parameter types. `defines` become macros; a torch dtype
        becomes its C type. `dependent` turns on programmatic dependent launch (sm_90 and later): the kernel may
        start before the previous one ends, and must run `griddepcontrol.wait` before it touches memory.
        """
        grid, block = _dim3("grid", grid, _GRID_LIMITS), _dim3("block", block, _BLOCK_LIMITS)
        if not 1 <= math.prod(block) <= 1024:
            raise ValueError(f"block has {math.prod(block)} threads but must have 1 to 1024")
        if shared_bytes < 0:
            raise ValueError(f"shared_bytes is {shared_bytes} but must not be negative")
        device = self._device_of(args)
        target, macros = capability(device), _macros(defines)
        if not target:
            raise NoGpuError(f"the CUDA kernel {self.name} needs tensors on a GPU, but they are on {device}")
        binary = self._binary(target, macros)
        converted = _converter(self.name, binary.parameters)(args)
        if (run := dry_run.get()) is not None:
            run.compiled.append(compiled_cuda(self.name, target, binary, shared_bytes))
        elif 0 not in grid:
            if (function := self._functions.get((device.index, macros))) is None:
                from ._driver import Function

                function = self._functions[device.index, macros] = Function(binary, device.index)
            settings = grid, block, converted, shared_bytes, dependent and target >= 90
            function.launch(*settings)
            if (launches := recording.get()) is not None:
                tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
                prepare = functools.partial(function.prepare, *settings, list(tensors))
                launches.append(Launch(list(tensors.values()), prepare))

    def _binary(self, target: int, macros: tuple[str, ...]) -> Binary:
        if (binary := self._binaries.get((target, macros))) is None:
            program = Program(self.source, self._filename, self.name, self._headers, macros, self._options, target)
            binary = self._binaries[target, macros] = _cache.load_or_build(program, self._hash_included())
            if binary.warnings:
                warnings.warn(f"{self.name} compiled with warnings:\n{binary.warnings}", CompileWarning, stacklevel=3)
        return binary

    def _hash_included(self) -> str:
        return _headers.included_files([self.source, *dict(self._headers).values()], _headers.user_dirs(self._options))

    def _device_of(self, args: tuple[Any, ...]) -> torch.device:
        devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
        if len(devices) != 1:
            found = " and ".join(sorted(map(str, devices))) or "none"
            raise ValueError(f"{self.name} needs its tensors on one device, but got {found}")
        return devices.pop()


def _macros(defines: Mapping[str, Define] | None) -> tuple[str, ...]:
    defines = defines or {}
    # Floats bypass the lru_cache, which would treat 0.0 and -0.0 as the same key.
    return (_format_macros.__wrapped__ if float in map(type, defines.values()) else _format_macros)(**defines)


@functools.lru_cache(maxsize=4096, typed=True)
def _format_macros(**defines: Define) -> tuple[str, ...]:
    return tuple(sorted(f"{name} {_macro_value(name, value)}" for name, value in defines.items()))


def _macro_value(name: str, value: Define) -> int | float | str:
    if isinstance(value, int):
        return int(value)
    if isinstance(value, (float, str)):
        return value
    if isinstance(value, torch.dtype) and value in _parameters.C_TYPES:
        return _parameters.C_TYPES[value]
    raise TypeError(f"defines[{name!r}] is {value!r} but must be a number, text or a dtype with a C type")


def _dim3(name: str, shape: Shape, limits: tuple[int, ...]) -> tuple[int, ...]:
    if type(shape) is int and 0 <= shape <= limits[0]:
        return shape, 1, 1
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} has {len(sizes)} axes but must have 1 to 3")
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            raise TypeError(f"{name} is {shape!r} but must hold integers")
        if not 0 <= size <= limits[axis]:
            raise ValueError(f"{name} is {size} along axis {axis} but must be 0 to {limits[axis]}")
    return (*sizes, 1, 1)[:3]


def _reject_external_includes(texts: list[str], options: tuple[str, ...]) -> None:
    """The cache key covers only the files below `-I` folders, so editing any other would leave the cache stale."""
    found = [option for option in options if re.match(r"--?include(?!-path=)|--?pre-include", option)]
    found += [line for text in texts for line in re.findall(r'(?m)^\s*(#\s*include(?:\s*["<]/|\s+\w).*)', text)]
    if found:
        raise ValueError(
            f"{found[0]} reads files that are not part of the cache key; pass their text in headers, or use -I"
        )

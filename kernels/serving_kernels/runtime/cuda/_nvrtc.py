"""Compile CUDA C++ to machine code with NVRTC, which needs neither a GPU nor a driver."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._parameters import PROBE, parameter_codes, probe_expression


class CompileError(RuntimeError):
    """Raised when CUDA source does not compile. The message quotes the offending lines."""


@dataclass(frozen=True)
class Program:
    """Everything that a caller can vary about one compilation."""

    source: str
    filename: str
    entry: str
    headers: tuple[tuple[str, str], ...]
    macros: tuple[str, ...]
    options: tuple[str, ...]
    capability: int


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str
    parameters: tuple[str, ...]
    program: Program = field(repr=False)


@functools.cache
def _include_dir() -> Path:
    """Triton is always installed and ships the toolkit's headers, so every machine uses the same ones."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("CUDA's headers come with Triton: pip install triton", name="triton")
    return Path(spec.origin).parent / "backends" / "nvidia" / "include"


@functools.cache
def compiler_version() -> str:
    major, minor = _call("nvrtcVersion")
    headers = re.search(rb"#define CUDA_VERSION (\d+)", (_include_dir() / "cuda.h").read_bytes())
    return f"NVRTC {major}.{minor}, headers {headers[1].decode() if headers else 'unknown'}"


def build(program: Program) -> Binary:
    with _compiled(program) as handle:
        symbol, probe = (_call("nvrtcGetLoweredName", handle, e)[0].decode() for e in _expressions(program))
        cubin = _read(handle, "nvrtcGetCUBIN")
    if not cubin:
        raise CompileError(f"the options {list(program.options)} make NVRTC produce no machine code")
    return Binary(cubin, symbol, parameter_codes(probe), program)


def ptx_and_cubin(program: Program) -> tuple[str, bytes]:
    """Both must come from the same compilation, since the cubin's line table points into the PTX."""
    with _compiled(program) as handle:
        ptx = _read(handle, "nvrtcGetPTX").rstrip(b"\0").decode(errors="replace")
        return ptx, _read(handle, "nvrtcGetCUBIN")


def _expressions(program: Program) -> list[bytes]:
    return [program.entry.encode(), probe_expression(program.entry).encode()]


@contextlib.contextmanager
def _compiled(program: Program) -> Iterator[Any]:
    from cuda.bindings import nvrtc

    names = [name.encode() for name, _ in program.headers]
    texts = [text.encode() for _, text in program.headers]
    # The macros are not -D options, since those reach NVRTC's built-in header, where one named T breaks templates.
    macros = "".join(f"#define {macro}\n" for macro in program.macros)
    source = f"{macros}#line 1\n{program.source}\n{PROBE}".encode()
    (handle,) = _call("nvrtcCreateProgram", source, program.filename.encode(), len(names), texts, names)
    try:
        expressions = _expressions(program)
        for expression in expressions:
            _call("nvrtcAddNameExpression", handle, expression)
        options = [
            f"--gpu-architecture=sm_{program.capability}",
            f"--include-path={_include_dir()}",
            "--no-source-include",  # a header found beside the source would not be part of the cache key
            "--generate-line-info",
            *program.options,
        ]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _read(handle, "nvrtcGetProgramLog")
            raise CompileError(_error_message(program, log.rstrip(b"\0").decode(errors="replace")))
        yield handle
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _call(function: str, *args: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*args)
    if status != 0:
        raise RuntimeError(f"{function} failed: {status!r}")
    return results


def _read(handle: Any, getter: str) -> bytes:
    content = bytearray(_call(f"{getter}Size", handle)[0])
    _call(getter, handle, content)
    return bytes(content)


def _error_message(program: Program, log: str) -> str:
    """Keep NVRTC's messages, which quote the offending lines, but drop those that our signature probe causes."""
    messages = re.split(r"\n(?=\S+\(\d+\): )", log.strip())
    own = [message for message in messages if not message.startswith("__nv_name_map")]
    title = f"{program.entry} did not compile for sm_{program.capability}"
    if any("error" in message.partition("\n")[0] for message in own):
        return "\n".join([f"{title}:", *own])
    return f"{title}: the source has no __global__ function of that name.\n{messages[0]}"

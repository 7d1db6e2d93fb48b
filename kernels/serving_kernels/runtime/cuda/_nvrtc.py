"""Compile CUDA C++ to machine code with NVRTC, which needs neither a GPU nor a driver."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from . import _headers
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
    warnings: str
    program: Program = field(repr=False)


@functools.cache
def compiler_version() -> str:
    major, minor = _call("nvrtcVersion")
    return f"NVRTC {major}.{minor}, {_headers.versions()}"


def build(program: Program) -> Binary:
    with _compiled(program) as handle:
        symbol, probe = (_call("nvrtcGetLoweredName", handle, e)[0].decode() for e in _expressions(program))
        cubin, messages = _read(handle, "nvrtcGetCUBIN"), _messages(handle)
    if not cubin:
        raise CompileError(f"the options {list(program.options)} make NVRTC produce no machine code")
    libraries = (*map(str, _headers.library_dirs()), "__nv_name_map")
    warnings = "\n".join(
        message for message in messages if ": warning" in message and not message.startswith(libraries)
    )
    return Binary(cubin, symbol, parameter_codes(probe), warnings, program)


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

    headers = _headers.STANDARD | dict(program.headers)
    names, texts = [name.encode() for name in headers], [text.encode() for text in headers.values()]
    prelude = _headers.prelude([program.source, *dict(program.headers).values()], program.macros)
    # The macros are not -D options, since those reach NVRTC's built-in header, where one named T breaks templates.
    macros = "".join(f"#define {macro}\n" for macro in program.macros)
    source = f"{prelude}{macros}#line 1\n{program.source}\n{PROBE}".encode()
    (handle,) = _call("nvrtcCreateProgram", source, program.filename.encode(), len(names), texts, names)
    try:
        expressions = _expressions(program)
        for expression in expressions:
            _call("nvrtcAddNameExpression", handle, expression)
        options = [
            f"--gpu-architecture=sm_{program.capability}",
            *(f"--include-path={folder}" for folder in _headers.library_dirs()),
            # A header beside the source would not be part of the cache key. Those below a -I folder are.
            *([] if _headers.user_dirs(program.options) else ["--no-source-include"]),
            "--generate-line-info",
            *_headers.options_for(program.source),
            *program.options,
        ]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(_error_message(program, _messages(handle)))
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


def _messages(handle: Any) -> list[str]:
    log = _read(handle, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
    log = re.sub(r"\nRemark: The warnings can be suppressed.*\n", "", log)
    return [message.rstrip() for message in re.split(r"\n(?=\S+\(\d+\): )", log.strip())]


def _error_message(program: Program, messages: list[str]) -> str:
    """Keep NVRTC's messages, which quote the offending lines, but drop those that our signature probe causes."""
    own = [message for message in messages if not message.startswith("__nv_name_map")]
    title = f"{program.entry} did not compile for sm_{program.capability}"
    if any("error" in message.partition("\n")[0] for message in own):
        return "\n".join([f"{title}:", *own])
    return f"{title}: the source has no __global__ function of that name.\n{messages[0]}"

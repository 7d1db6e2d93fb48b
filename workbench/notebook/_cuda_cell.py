"""Turn a `%%cuda` cell into kernels."""

import argparse
import keyword
import re
import shlex
from collections.abc import Iterator

from serving_kernels.runtime import CompileError, CudaKernel

from ..common import this_arch

_FILE, _DEFAULTS, _PROBE = "cell.cu", "defaults.cuh", "workbench_probe"
_NOT_CODE = re.compile(r"""(?s)//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")
_TEMPLATE_HEAD = re.compile(r"\btemplate\s*<[^;{}]*?\b__global__\b([^;{}]*)\{")
_ATTRIBUTE = re.compile(r"\b__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")  # such as __launch_bounds__(...)


def compile_cell(line: str, cell: str) -> dict[str, CudaKernel]:
    """Compile every kernel in the cell and return them by Python name. If one fails, this raises."""
    defaults, named, options = _read_options(line)
    arch = this_arch()

    def kernel(entry: str, header: str) -> CudaKernel:
        # Exactly one line replaces the magic's own line, so that the compiler's line numbers match the cell's.
        first, headers = (f'#include "{_DEFAULTS}"', {_DEFAULTS: header}) if header else ("// %%cuda", {})
        return CudaKernel(f"{first}\n{cell}", entry, headers=headers, options=options, filename=_FILE)

    try:
        # Ask the compiler what the cell defines, since a text search would be misled by #if and macros.
        cubin = kernel(_PROBE, f"__global__ void {_PROBE}() {{}}\n{defaults}").compile(arch).cubin
    except CompileError as error:
        raise CompileError(_errors_in_cell(cell, str(error).replace(_PROBE, "the cell", 1))) from None
    templates = [f"{name}<>" for name in _templates_in(cell)]
    taken = {entry.partition("<")[0].strip() for _, entry in named}
    found = [entry for entry in _kernels_in(cubin) if entry not in {_PROBE, *taken}]
    found += [entry for entry in templates if _bare(entry) not in map(_bare, taken)]

    kernels: dict[str, CudaKernel] = {}
    for name, entry in [*((_bare(entry), entry) for entry in found), *named]:
        if name in kernels:
            raise ValueError(f'{name} names two kernels: rename an overload, or bind one with -k "other={entry}"')
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f'{name} cannot be a name in Python: bind the kernel with -k "other={entry}"')
        kernels[name] = kernel(entry, defaults)
    if not kernels:
        raise ValueError("the cell has no __global__ function, and cells share no code, so there is nothing to bind")
    for name, bound in kernels.items():
        try:
            bound.compile(arch)
        except CompileError as error:
            if bound.name in templates and f"{_FILE}(" not in str(error):
                raise ValueError(f'{name} is a template: give its arguments, as in %%cuda -k "{name}<float>"') from None
            raise
    return kernels


def _read_options(line: str) -> tuple[str, list[tuple[str, str]], list[str]]:
    """Return the header that defines the macros' defaults, the (name, kernel) pairs, and NVRTC's options."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-D", action="append", default=[])
    parser.add_argument("-k", action="append", default=[])
    try:
        ours, options = parser.parse_known_args(shlex.split(line))
    except (argparse.ArgumentError, ValueError) as error:
        raise ValueError(f"the options of %%cuda cannot be read: {error}") from None
    if stray := [option for option in options if not option.startswith("-")]:
        raise ValueError(f"{stray[0]!r} is not an option of %%cuda: quote a value with spaces, and write --name=value")
    macros = {}
    for text in ours.D:
        name, equals, value = text.partition("=")
        if not name.isidentifier():
            raise ValueError(f"-D is {text!r} but must look like NAME=VALUE, such as -D BLOCK=256")
        macros[name] = value if equals else "1"
    named = []
    for text in ours.k:
        if not (match := re.fullmatch(r"\s*(?:(\w+)\s*=\s*)?([\w:]+\s*(?:<.*>)?)\s*", text)):
            raise ValueError(f'-k is {text!r} but must look like "scale<float>" or "name=scale<float>"')
        named.append((match[1] or _bare(match[2]), match[2]))
    defaults = "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in macros.items())
    return defaults, named, options


def _bare(entry: str) -> str:
    return entry.partition("<")[0].rpartition(":")[2].strip()


def _kernels_in(cubin: bytes) -> list[str]:
    """List the C++ names of the non-template kernels. Unlike a device function, a kernel has a parameter bank."""
    symbols = {symbol.decode() for symbol in re.findall(rb"\.nv\.constant0\.(\w+)\0", cubin)}
    return sorted(filter(None, map(_demangled, symbols)))


def _demangled(symbol: str) -> str | None:
    if not (start := re.match(r"_Z(N?)", symbol)):
        return symbol  # extern "C"
    parts: list[str] = []
    rest = symbol[start.end() :]
    while (start[1] or not parts) and (length := re.match(r"L?(\d+)", rest)):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return None if rest.startswith("I") else "::".join(part for part in parts if not part.startswith("_GLOBAL__N"))


def _templates_in(cell: str) -> Iterator[str]:
    """Find the template kernels in the text, since an uninstantiated template leaves no machine code."""
    for head in _TEMPLATE_HEAD.findall(_NOT_CODE.sub(" ", cell)):
        if name := re.match(r"[^(<]*?(\w+)\s*\(", _ATTRIBUTE.sub(" ", head)):
            yield name[1]


def _errors_in_cell(cell: str, message: str) -> str:
    """Drop the errors in the code that we append to the cell, which occur only if the cell is incomplete."""
    last = len(cell.splitlines()) + 1
    parts = re.split(r"\n(?=\S+\(\d+\): |At end of source)", re.sub(r"\s*\d+ errors? detected in .*", "", message))
    own = [part for part in parts if not (at := re.match(rf"{_FILE}\((\d+)\)", part)) or int(at[1]) <= last]
    if len(own) < len(parts) and not any(re.match(rf"{_FILE}\(\d+\): error", part) for part in own):
        own.append(f"{_FILE}({last}): error: the cell ends inside a declaration; is a }} or a ; missing?")
    return "\n".join(part.rstrip() for part in own)

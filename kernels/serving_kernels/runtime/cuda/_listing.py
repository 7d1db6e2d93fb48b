"""A compiled CUDA kernel that can give its PTX and its source lines."""

import functools
import re

from ..target import Compiled, Listing
from ._nvrtc import Binary, Program, ptx_and_cubin

_LINE_DIRECTIVE = re.compile(r'\s*#\s*(?:line\s+)?(\d+)(?:\s+"([^"]*)")?')


def compiled_cuda(name: str, target: int, binary: Binary, shared_bytes: int = 0) -> Compiled:
    listing = functools.partial(_listing, binary)
    return Compiled(name, f"sm_{target}", binary.cubin, _listing=listing, _launch_shared_bytes=shared_bytes)


def _listing(binary: Binary) -> Listing:
    ptx, cubin = ptx_and_cubin(binary.program)
    return Listing(binary.symbol, cubin, ptx, _sources(binary.program))


def _sources(program: Program) -> dict[str, dict[int, str]]:
    """Each line under the name and number that the compiler gives it, which `#line` can change."""
    sources: dict[str, dict[int, str]] = {}
    for name, text in [(program.filename, program.source), *program.headers]:
        number = 1
        for line in text.split("\n"):
            if directive := _LINE_DIRECTIVE.match(line):
                number, name = int(directive[1]), directive[2] or name
            else:
                sources.setdefault(name, {})[number] = line.rstrip()
                number += 1
    return sources

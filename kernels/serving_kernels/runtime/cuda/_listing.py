"""Build the `Compiled` of a CUDA kernel, which can produce its PTX and source lines on demand."""

import re

from ..target import Compiled, Listing
from ._nvrtc import Binary, Program, ptx_and_cubin

_LINE_DIRECTIVE = re.compile(r'\s*#\s*(?:line\s+)?(\d+)(?:\s+"([^"]*)")?')


def compiled_cuda(name: str, target: int, binary: Binary, shared_bytes: int = 0) -> Compiled:
    def listing() -> Listing:
        ptx, cubin = ptx_and_cubin(binary.program)
        return Listing(binary.symbol, cubin, ptx, _sources(binary.program))

    return Compiled(name, f"sm_{target}", binary.cubin, _listing=listing, _launch_shared_bytes=shared_bytes)


def _sources(program: Program) -> dict[str, dict[int, str]]:
    """The source lines, keyed by the file name and line number that the compiler reports, which `#line` can change."""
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

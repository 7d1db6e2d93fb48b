"""Read Triton's IR, in MLIR's text form."""

import functools
import re
from collections.abc import Iterator

from serving_kernels.tooling import unescaped

from ._files import Files, Frame

_FRAME = re.compile(r'"([^"]*)":(\d+):(\d+)')
_FRAME_OR_ALIAS = re.compile(rf"{_FRAME.pattern}|(#loc\d*)")
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


def frames_in(ir: str) -> list[Frame]:
    return [(unescaped(path), int(line), int(column)) for path, line, column in _FRAME.findall(ir)]


def operations(ir: str) -> Iterator[tuple[str, list[Frame]]]:
    """Yield each operation with its stack of inlined calls, innermost first."""
    aliases = dict(re.findall(r"(?m)^(#loc\d*) = (.*)", ir))

    @functools.cache
    def frames(location: str) -> list[Frame]:
        parts = _FRAME_OR_ALIAS.finditer(location)
        return [frame for part in parts for frame in (frames(aliases[part[4]]) if part[4] else frames_in(part[0]))]

    found: list[tuple[str, list[Frame]]] = []
    regions: list[int] = []
    for line in ir.splitlines():
        if not line.startswith("    ") or (line := line.strip()).startswith("^"):
            continue
        locations = _LOCATION.findall(line)
        stack = frames(locations[-1]) if locations else []
        if not line.startswith("}"):
            if line.endswith("{"):
                regions.append(len(found))
            found.append((_LOCATION.sub("", line).rstrip("({ "), stack))
        elif not line.endswith("{"):  # the location of a loop or a reduction follows its closing brace
            start = regions.pop()
            found[start] = found[start][0], stack
    yield from found


def without_folders(ir: str, files: Files) -> str:
    return _FRAME.sub(lambda frame: f'"{files.name(unescaped(frame[1]))}":{frame[2]}:{frame[3]}', ir)

"""Read PTX: its instructions, and the source lines that they came from."""

import os
import re
from collections.abc import Iterator

from ._files import Files, Frame

_FILE = re.compile(r'(?m)^(\s*\.file\s+(\d+)\s+)"([^"]*)"')
_LOC = re.compile(r"\.loc\s+(\d+) (\d+) (\d+)(?:.*inlined_at (\d+) (\d+) (\d+))?")
_CALLER = re.compile(r"@\[ (.+?):(\d+)(?::(\d+))?(?= )")
_FUNCTION = re.compile(r"(?:\.\w+\s+)*\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)")


def stacks(ptx: str, known: list[Frame]) -> dict[int, list[Frame]]:
    """Map each line of `ptx` to its stack of inlined calls, innermost first. `known` are the frames of the IR."""
    paths = {match[2]: _unescaped(match[3]) for match in _FILE.finditer(ptx)}
    by_name = {(os.path.basename(path), line, column): (path, line, column) for path, line, column in known}
    latest: dict[Frame, list[Frame]] = {}
    found: dict[int, list[Frame]] = {}
    stack: list[Frame] = []
    in_asm = False
    for number, line in enumerate(ptx.split("\n"), 1):
        line = line.strip()
        if line in ("// begin inline asm", "// end inline asm"):
            in_asm = "begin" in line
        elif _FUNCTION.match(line):
            stack = []
        # Newer LLVMs advance the source line inside inline assembly, which attributes a load to a later statement.
        elif (loc := _LOC.match(line)) and not in_asm:
            frame = paths[loc[1]], int(loc[2]), int(loc[3])
            if loc[4]:
                caller = paths[loc[4]], int(loc[5]), int(loc[6])
                callers = latest.get(caller, [caller])
            else:  # Triton 3.6 names the callers only in a comment, and without their folders
                named = [(name, int(row), int(column or 0)) for name, row, column in _CALLER.findall(line)]
                callers = [by_name[each] for each in named if each in by_name]
            stack = latest[frame] = [frame, *callers]
        found[number] = stack
    return found


def instructions(ptx: str, symbol: str) -> Iterator[tuple[int, str]]:
    """The line numbers and statements of the kernel `symbol` and of the functions that it calls."""
    bodies = _bodies(ptx)
    reached = [symbol]
    for name in reached:
        for number, statement in bodies[name]:
            yield number, statement
            if re.match(r"(@\S+ )?call\b", statement):
                reached += [word for word in re.findall(r"[\w$]+", statement) if word in bodies.keys() - reached]


def _bodies(ptx: str) -> dict[str, list[tuple[int, str]]]:
    bodies: dict[str, list[tuple[int, str]]] = {}
    name, unfinished, depth = None, "", 0
    for number, line in enumerate(ptx.split("\n"), 1):
        line = line.partition("//")[0].strip()
        if not depth and (function := _FUNCTION.match(line)):
            name = function[1]
        was_inside, depth = depth > 0, depth + line.count("{") - line.count("}")
        if name is None or not was_inside or line.startswith((".loc\t", ".loc ", ".pragma")):
            continue
        *statements, unfinished = f"{unfinished} {line}".split(";")
        for statement in statements:
            statement = re.sub(r"^(?:[{}\s]|[\w$]+:(?!:))*", "", statement)  # scopes and labels
            if statement and not statement.startswith("."):
                bodies.setdefault(name, []).append((number, " ".join(statement.split())))
        if not depth:
            name, unfinished = None, ""
    return bodies


def without_folders(ptx: str, files: Files) -> str:
    """Shorten the paths, and remove the debug sections, which spell them out in bytes."""
    ptx = re.sub(r"(?ms)^\s*\.section\s+\.debug.*?\}", "", ptx)
    ptx = re.sub(r"(?m)^(\s*\.loc\s.*?)\s*//.*", r"\1", ptx)
    return _FILE.sub(lambda match: f'{match[1]}"{files.name(_unescaped(match[3]))}"', ptx)


def _unescaped(path: str) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path.encode()))

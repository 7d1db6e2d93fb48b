"""One compiled kernel, as plain data."""

from dataclasses import dataclass, field

FORMS = ("ir", "ptx", "sass")


def opcode(instruction: str) -> str:
    """The opcode of a SASS instruction, with its modifiers and without its predicate, such as `LDG.E.128`."""
    return instruction.split()[instruction.startswith("@")]


@dataclass(frozen=True)
class Line:
    """A source line and the code compiled from it. Code that has no source line is under file "" and line 0."""

    file: str
    number: int
    text: str
    ir: tuple[str, ...]
    ptx: tuple[str, ...]
    sass: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    """One compiled kernel: its resource usage, instruction counts and listings.

    The counts are static: they count SASS instructions in the code, not executions. The loads and stores map an access
    width, in bytes per thread, to a count.
    """

    name: str
    language: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: int
    loads: dict[int, int]
    stores: dict[int, int]
    spill_loads: dict[int, int]
    spill_stores: dict[int, int]
    lines: tuple[Line, ...] = field(repr=False)
    sources: dict[str, dict[int, str]] = field(repr=False)
    ttir: str = field(repr=False)
    ttgir: str = field(repr=False)
    ptx: str = field(repr=False)
    sass: str = field(repr=False)
    # Each SASS instruction in order, with its file and line.
    _instructions: tuple[tuple[str, str, int], ...] = field(default=(), repr=False, compare=False)

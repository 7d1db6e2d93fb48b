"""Find where two compilations differ, by source line and opcode."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ._result import Kernel, Line, opcode

T = TypeVar("T")


@dataclass(frozen=True)
class Change:
    """A source line that compiled differently, with its number of SASS instructions by opcode on either side."""

    file: str
    number: int
    text: str
    before: dict[str, int]
    after: dict[str, int]


@dataclass(frozen=True)
class KernelDiff:
    """The differences in one launch. `before` or `after` is None if only the other side has this launch."""

    before: Kernel | None
    after: Kernel | None
    changes: tuple[Change, ...]


def compare_kernels(before: Sequence[Kernel], after: Sequence[Kernel]) -> tuple[KernelDiff, ...]:
    pairs = _paired(before, after, lambda kernel: kernel.name, lambda _: None)
    return tuple(KernelDiff(old, new, _changes(old, new)) for old, new in pairs)


def _changes(before: Kernel | None, after: Kernel | None) -> tuple[Change, ...]:
    if before is None or after is None:
        return ()
    # Lines that have moved are matched by text, so that an edited kernel can be compared with its older version.
    pairs = _paired(
        before.lines,
        after.lines,
        lambda line: (line.file, line.number, line.text),
        lambda line: line.text.strip() if before.sources != after.sources else id(line),
    )
    changes = [
        Change(line.file, line.number, line.text, _opcodes(old), _opcodes(new))
        for old, new in pairs
        if (line := new or old) and _opcodes(old) != _opcodes(new)
    ]
    files = [*after.sources, *before.sources, ""]
    return tuple(sorted(changes, key=lambda change: (files.index(change.file), change.number)))


def _opcodes(line: Line | None) -> dict[str, int]:
    return dict(Counter(map(opcode, line.sass if line else ())))


def _paired(old: Sequence[T], new: Sequence[T], *keys: Callable[[T], Hashable]) -> list[tuple[T | None, T | None]]:
    """Pair the items by the first key, then pair what is left by the next key, and so on."""
    partners: dict[int, T] = {}
    unmatched = list(new)
    for key in keys:
        for index, item in enumerate(old):
            match = next((i for i, other in enumerate(unmatched) if key(other) == key(item)), None)
            if index not in partners and match is not None:
                partners[index] = unmatched.pop(match)
    return [*((item, partners.get(index)) for index, item in enumerate(old)), *((None, item) for item in unmatched)]

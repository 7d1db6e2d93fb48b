"""Find the tuned back end and config for a call. The nearest swept case wins, and a user's table wins a tie."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from ..files import user_dir
from ._launch_cache import plans
from ._table_format import Entry, Value, read_table

# Each built-in op's folder of shipped tables, filled in as the ops are imported.
shipped_tables: dict[str, Path] = {}
# For each op, the fields that a case may leave out because older callers do not know them, and their defaults.
optional_fields: dict[str, dict[str, Value]] = {}


@dataclass(frozen=True)
class Choice:
    """The result of a table look-up: a `backend`, its launcher's `config`, and `origin`, which names the entry."""

    backend: str
    config: Mapping[str, Value]
    origin: str


def tables_dir() -> Path:
    """Return the user's tuned-table folder: `$SERVING_KERNELS_TABLES`, or `serving_kernels` in their config folder."""
    return user_dir("SERVING_KERNELS_TABLES", "XDG_CONFIG_HOME", "~/.config")


def reload_tables() -> None:
    """Make the next call read the tuned tables again, and clear the launch cache. Otherwise they are read only once."""
    _entries_per_table.cache_clear()
    _nearest.cache_clear()
    plans.clear()


def tuned_choice(op: str, arch: str, case: Mapping[str, Value], *, backend: str | None = None) -> Choice | None:
    """Return the fastest table entry for the swept case nearest to `case`, or None if no table has an entry.

    Cases are compared field by field, in the order of `case`: numbers by their ratio, and other values by
    equality. `backend` limits the search to that back end's entries.
    """
    if not isinstance(op, str):
        raise TypeError(f"op is {type(op).__name__} but must be the op's name")
    return _nearest(op, arch, tuple(case.items()), backend)


def whole_case(op: str, case: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in optional_fields.get(op, {}).items() if name not in case} | dict(case)


def table_paths(op: str, arch: str) -> list[Path]:
    """The paths of the op's existing tables, with the user's before the shipped one."""
    folders = [tables_dir() / op, *([shipped_tables[op]] if op in shipped_tables else [])]
    paths = [folder / f"{arch}.json" for folder in folders]
    return [path for path in paths if path.is_file()]


@functools.cache
def _entries_per_table(op: str, arch: str) -> list[list[Entry]]:
    return [read_table(path, op, arch)[1] for path in table_paths(op, arch)]


@functools.lru_cache(maxsize=4096)
def _nearest(op: str, arch: str, case: tuple[tuple[str, Value], ...], backend: str | None) -> Choice | None:
    case = tuple(whole_case(op, dict(case)).items())
    ranked = [
        ((_distances(case, entry), priority, entry.us), entry)
        for priority, entries in enumerate(_entries_per_table(op, arch))
        for entry in entries
        if backend in (None, entry.backend)
    ]
    if not ranked:
        return None
    _, best = min(ranked, key=lambda pair: pair[0])
    return Choice(best.backend, MappingProxyType(best.config), best.origin)


def _distances(case: tuple[tuple[str, Value], ...], entry: Entry) -> list[float]:
    if unknown := entry.case.keys() - dict(case).keys():
        raise ValueError(f"{entry.origin}.case.{min(unknown)} is not one of {', '.join(dict(case))}")
    # A field that the entry leaves out matches anything.
    return [_distance(value, entry.case.get(name, value), f"{entry.origin}.case.{name}") for name, value in case]


def _distance(wanted: Value, swept: Value, origin: str) -> float:
    if wanted == swept:
        return 0.0
    if wanted is None or swept is None or (isinstance(wanted, str) and isinstance(swept, str)):
        return math.inf
    if isinstance(wanted, str) or isinstance(swept, str):
        raise ValueError(f"{origin} is {swept!r} but must be a value like {wanted!r}")
    return abs(math.log(wanted / swept)) if min(wanted, swept) > 0 else math.inf

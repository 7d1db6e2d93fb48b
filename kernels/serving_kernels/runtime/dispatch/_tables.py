"""Find the tuned back end and config for a call. The nearest swept case wins, and a user's table wins a tie."""

import functools
import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from ..files import user_dir
from ..sizes import next_power_of_2
from ._launch_cache import plans
from ._table_format import Entry, Value, read_table

# Each built-in op's folder of shipped tables, filled in as the ops are imported.
shipped_tables: dict[str, Path] = {}
# For each op, the fields that a case may leave out because older callers do not know them, and their defaults.
optional_fields: dict[str, dict[str, Value]] = {}
# A built-in op rounds these up to a power of two before it looks up a call.
_BATCH_FIELDS = ("tokens", "rows")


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


def effective_case(op: str, case: Mapping[str, Value]) -> dict[str, Value]:
    """The case as the op itself would give it: with its optional fields, and with the batch size rounded up."""
    whole = {name: value for name, value in optional_fields.get(op, {}).items() if name not in case} | dict(case)
    return whole | _rounded_batch(op, case)


def _rounded_batch(op: str, case: Mapping[str, Value]) -> dict[str, Value]:
    sizes = {name: case.get(name) for name in _BATCH_FIELDS if op in shipped_tables}
    return {name: next_power_of_2(size) for name, size in sizes.items() if type(size) is int and size > 0}


def table_paths(op: str, arch: str) -> list[Path]:
    """The paths of the op's existing tables, with the user's before the shipped one."""
    shipped = [shipped_tables[op] / f"{arch}.json"] if op in shipped_tables else []
    return _user_table_paths(op, arch) + [path for path in shipped if path.is_file()]


def _user_table_paths(op: str, arch: str) -> list[Path]:
    """Other spellings of the name, such as sm90.json, count too. A file that only looks like a table gets a warning."""
    root = tables_dir()
    proper, found = root / op / f"{arch}.json", []
    strays = [path for path in _json_files(root) if op in path.stem or _arch_named(path) == arch]
    for path in _json_files(root / op):
        if (named := _arch_named(path)) == arch:
            found.append(path)
        elif named is None:
            strays.append(path)
    for path in strays:
        warnings.warn(f"{path} is not used: a table of {op} for {arch} must be {proper}", stacklevel=2)
    return sorted(found, key=lambda path: path != proper)


def _json_files(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json" and not path.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        # A home folder that cannot be entered, as in a container, is no sign that the user has tables.
        if os.environ.get("SERVING_KERNELS_TABLES") or os.path.exists(folder):
            warnings.warn(f"cannot read the tuned tables in {folder} ({error.strerror})", stacklevel=2)
        return []


def _arch_named(path: Path) -> str | None:
    match = re.fullmatch(r"sm[-_ ]?(\d+)a?", path.stem, re.IGNORECASE)
    return match and f"sm_{match[1]}"


@functools.cache
def _entries_per_table(op: str, arch: str) -> list[list[Entry]]:
    tables = []
    for path in table_paths(op, arch):
        try:
            tables.append(read_table(path, op, arch)[1])
        except OSError as error:
            warnings.warn(f"cannot read the tuned table {path} ({error.strerror}), so it is not used", stacklevel=2)
        else:
            _warn_of_unusable(op, tables[-1])
    return tables


def _warn_of_unusable(op: str, entries: list[Entry]) -> None:
    first: dict[tuple[str, frozenset[tuple[str, Value]]], Entry] = {}
    for entry in sorted(entries, key=lambda entry: (_is_inexact(op, entry), entry.us)):
        case = frozenset((entry.case | _rounded_batch(op, entry.case)).items())
        if (chosen := first.setdefault((entry.backend, case), entry)) is not entry:
            rounding = ", since batch sizes are rounded up to a power of two" * (chosen.case != entry.case)
            warnings.warn(f"{entry.origin} is not used: {chosen.origin} serves the same calls{rounding}", stacklevel=2)
        for name, value in entry.case.items():
            if op in shipped_tables and isinstance(value, (int, float)) and value < 0:
                advice = "leave the field out to match every call"
                warnings.warn(f"{entry.origin}.case.{name} is {value}, which matches no call: {advice}", stacklevel=2)


def _is_inexact(op: str, entry: Entry) -> bool:
    return not _rounded_batch(op, entry.case).items() <= entry.case.items()


@functools.lru_cache(maxsize=4096)
def _nearest(op: str, arch: str, case: tuple[tuple[str, Value], ...], backend: str | None) -> Choice | None:
    wanted = effective_case(op, dict(case))
    ranked = [
        ((_distances(op, wanted, entry), priority, _is_inexact(op, entry), entry.us), entry)
        for priority, entries in enumerate(_entries_per_table(op, arch))
        for entry in entries
        if backend in (None, entry.backend)
    ]
    if not ranked:
        return None
    _, best = min(ranked, key=lambda pair: pair[0])
    return Choice(best.backend, MappingProxyType(best.config), best.origin)


def _distances(op: str, wanted: dict[str, Value], entry: Entry) -> list[float]:
    if unknown := entry.case.keys() - wanted.keys():
        raise ValueError(f"{entry.origin}.case.{min(unknown)} is not one of {', '.join(wanted)}")
    # A field that the entry leaves out matches anything. So does null for a built-in op, whose own cases have none.
    given = {name: value for name, value in entry.case.items() if value is not None or op not in shipped_tables}
    swept = wanted | given | _rounded_batch(op, entry.case)
    return [_distance(value, swept[name], f"{entry.origin}.case.{name}") for name, value in wanted.items()]


def _distance(wanted: Value, swept: Value, origin: str) -> float:
    if wanted == swept:
        return 0.0
    if wanted is None or swept is None or (isinstance(wanted, str) and isinstance(swept, str)):
        return math.inf
    if isinstance(wanted, str) or isinstance(swept, str):
        raise ValueError(f"{origin} is {swept!r} but must be a value like {wanted!r}")
    return abs(math.log(wanted / swept)) if min(wanted, swept) > 0 else math.inf

"""Read and validate a tuned-table file. Errors name the field that is wrong. docs/formats.md has the format."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TABLE_FORMAT = "kernel-workbench/tuned-table"
TABLE_VERSION = 1
_FIELDS = ("case", "backend", "config", "us", "swept", "run")

Value = bool | int | float | str | None


@dataclass(frozen=True)
class Entry:
    case: dict[str, Value]
    backend: str
    config: dict[str, Value]
    us: float
    origin: str


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read a versioned JSON file, in any encoding that JSON allows, with or without a byte-order mark."""
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f"{path}: format must be {kind!r}")
    version = document.get("version")
    if isinstance(version, bool) or version not in range(1, newest + 1):
        raise ValueError(
            f"{path}: version is {version!r}, but must be a whole number, and this release reads up to {newest}"
        )
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {max(names, key=names.count)!r} is given twice")
    return fields


def read_table(path: Path, op: str, arch: str) -> tuple[dict[str, Any], list[Entry]]:
    document = read_document(path, TABLE_FORMAT, TABLE_VERSION)
    for field, expected in (("op", op), ("arch", arch)):
        if document.get(field) != expected:
            raise ValueError(f"{path}: {field} is {document.get(field)!r} but must be {expected!r}")
    if not isinstance(document.get("entries"), list):
        raise ValueError(f"{path}: entries must be a list")
    return document, [_entry(raw, f"{path}: entries[{i}]") for i, raw in enumerate(document["entries"])]


def _entry(raw: Any, origin: str) -> Entry:
    if not isinstance(raw, dict):
        raise ValueError(f"{origin} must be an object")
    if unknown := raw.keys() - set(_FIELDS):
        raise ValueError(f"{origin}.{min(unknown)} is not one of {', '.join(_FIELDS)}")
    if not isinstance(raw.get("backend"), str):
        raise ValueError(f"{origin}.backend must be a name")
    us = raw.get("us", 0)
    if isinstance(us, bool) or not isinstance(us, (int, float)) or not 0 <= us < math.inf:
        raise ValueError(f"{origin}.us is {us!r} but must be a time in microseconds")
    case, config = (_plain_values(raw.get(field), f"{origin}.{field}") for field in ("case", "config"))
    return Entry(case, raw["backend"], config, us, origin)


def _plain_values(raw: Any, origin: str) -> dict[str, Value]:
    if not isinstance(raw, dict):
        raise ValueError(f"{origin} must be an object")
    for name, value in raw.items():
        if isinstance(value, (list, dict)) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{origin}.{name} is {value!r} but must be a number, text, true, false or null")
    # Some editors and spreadsheets write 128 as 128.0.
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in raw.items()}

"""The store of sweep results: one JSON line per record, with a checksum. docs/formats.md describes the format."""

import contextlib
import fcntl
import json
import os
import re
import warnings
import zlib
from pathlib import Path
from typing import Any, BinaryIO

VERSION = 1
_HEAD = b'{"version": 1, "crc"'

Record = dict[str, Any]


def _checksum(record: Record) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


class Store:
    """An append-only file of records. If two lines have the same key, the later one counts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_writable = True

    def require_own_file(self) -> None:
        """Refuse a file that holds something else, since appending would ruin it."""
        if os.path.isdir(self.path):
            raise ValueError(
                f"store is the folder {self.path}, but must be a file, such as {self.path / 'sweep.jsonl'}"
            )
        lines = [line for line in self._lines() if line.strip()]
        if lines and not any(map(is_store_line, lines)) and not (len(lines) == 1 and _HEAD.startswith(lines[0])):
            raise ValueError(f"{self.path} is not a sweep store, and a sweep would append to it: name a new file")

    def _lines(self) -> list[bytes]:
        try:
            with self.path.open("rb") as file:
                _lock(file, fcntl.LOCK_SH)
                return file.read().splitlines()
        except OSError as error:
            if os.path.exists(self.path):
                warnings.warn(f"cannot read {self.path} ({error.strerror}): nothing is reused", stacklevel=2)
            return []

    def read(self) -> dict[str, Record]:
        parsed = {number: _parse(line) for number, line in enumerate(self._lines(), start=1) if line.strip()}
        if damaged := [str(number) for number, record in parsed.items() if record is None]:
            shown = ", ".join(damaged[:5]) + (f" and {len(damaged) - 5} more" if len(damaged) > 5 else "")
            message = f"{self.path}: skipping line {shown}: damaged, or from a newer release"
            warnings.warn(message, stacklevel=2)
        return {record["key"]: record for record in parsed.values() if record is not None}

    def append(self, record: Record) -> None:
        line = json.dumps({"version": VERSION, "crc": _checksum(record), "record": record}).encode() + b"\n"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                _lock(file, fcntl.LOCK_EX)
                if file.seek(0, 2) and file.seek(-1, 2) >= 0 and file.read(1) != b"\n":
                    line = b"\n" + line  # a killed writer left half a line, which must not corrupt this one
                file.write(line)
        except OSError as error:
            if self._is_writable:
                advice = "Pass store= or set SERVING_KERNELS_CACHE."
                message = f"cannot write to {self.path} ({error.strerror}): new results will not be kept. {advice}"
                warnings.warn(message, stacklevel=2)
            self._is_writable = False


def _lock(file: BinaryIO, mode: int) -> None:
    # Some cluster file systems have no flock. Writers that collide there spoil a line, which its checksum shows.
    with contextlib.suppress(OSError):
        fcntl.flock(file, mode)


def is_store_line(line: bytes) -> bool:
    """Whether the line starts as a store's does, whatever its version and even if the rest is damaged."""
    return re.match(rb'{"version": ?\d+, ?"crc"', line) is not None or _parse(line) is not None


def _parse(line: bytes) -> Record | None:
    try:
        fields = json.loads(line)
        record = fields["record"]
        is_valid = fields["version"] == VERSION and fields["crc"] == _checksum(record) and "key" in record
    except (ValueError, TypeError, KeyError):
        return None
    return record if is_valid else None

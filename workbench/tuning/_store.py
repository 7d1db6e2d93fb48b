"""The store of sweep results: one JSON line per record, with a checksum. docs/formats.md describes the format."""

import fcntl
import json
import warnings
import zlib
from pathlib import Path
from typing import Any

VERSION = 1

Record = dict[str, Any]


def _checksum(record: Record) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


class Store:
    """An append-only file of records. If two lines have the same key, the later one counts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_writable = True

    def read(self) -> dict[str, Record]:
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                lines = file.read().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return {}
        parsed = {number: _parse(line) for number, line in enumerate(lines, start=1) if line.strip()}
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
                fcntl.flock(file, fcntl.LOCK_EX)
                if file.seek(0, 2) and file.seek(-1, 2) >= 0 and file.read(1) != b"\n":
                    line = b"\n" + line  # a killed writer left half a line, which must not corrupt this one
                file.write(line)
        except OSError as error:
            if self._is_writable:
                message = f"cannot write to {self.path} ({error.strerror}): new results will not be kept"
                warnings.warn(message, stacklevel=2)
            self._is_writable = False


def _parse(line: bytes) -> Record | None:
    try:
        fields = json.loads(line)
        record = fields["record"]
        is_valid = fields["version"] == VERSION and fields["crc"] == _checksum(record) and "key" in record
    except (ValueError, TypeError, KeyError):
        return None
    return record if is_valid else None

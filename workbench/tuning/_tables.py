"""Write a sweep's choices as the table that `backend="auto"` reads."""

import json
import os
from pathlib import Path
from typing import Any

from serving_kernels import runtime
from serving_kernels.tooling import TABLE_FORMAT, TABLE_VERSION, read_table, whole_case, write_atomically

from ..declaring import fingerprint


def merge_into_table(
    op: str, run: dict[str, Any], swept: list[dict[str, Any]], path: str | os.PathLike[str] | None
) -> Path:
    """Add the entries in `swept` to the op's table. `run` says how and where they were measured."""
    arch = run["arch"]
    target = runtime.tables_dir() if path is None else Path(path).expanduser()
    if target.suffix != ".json":
        target = target / op / f"{arch}.json"
    # A file that is not this op's table raises here, before anything is lost.
    old = read_table(target, op, arch)[0] if target.exists() else {"entries": []}

    run_id = fingerprint(json.dumps(run))[:8]
    new = [entry | {"run": run_id} for entry in swept]
    entries = list({_entry_key(op, entry): entry for entry in [*old["entries"], *new]}.values())
    runs = (old["runs"] if isinstance(old.get("runs"), dict) else {}) | {run_id: run}
    runs = {key: value for key, value in runs.items() if any(entry.get("run") == key for entry in entries)}
    heading = old | {"format": TABLE_FORMAT, "version": TABLE_VERSION, "op": op, "arch": arch, "runs": runs}
    write_atomically(target, _text(heading, entries).encode())
    runtime.reload_tables()
    return target


def _entry_key(op: str, entry: dict[str, Any]) -> tuple[str, frozenset[Any]]:
    return entry["backend"], frozenset(whole_case(op, entry["case"]).items())


def _text(heading: dict[str, Any], entries: list[dict[str, Any]]) -> str:
    """Format the table with one entry per line, which is easy to edit and to diff."""
    order = dict.fromkeys(("format", "version", "op", "arch", *heading))
    fields = [f"  {json.dumps(name)}: {json.dumps(heading[name])}," for name in order if name != "entries"]
    rows = ",\n".join(f"    {json.dumps(entry)}" for entry in entries)
    return "\n".join(["{", *fields, '  "entries": [', rows, "  ]", "}", ""])

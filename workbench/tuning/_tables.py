"""Write a sweep's choices as the table that `backend="auto"` reads."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import filelock

from serving_kernels import runtime
from serving_kernels.tooling import TABLE_FORMAT, TABLE_VERSION, effective_case, read_table, write_atomically

from ..declaring import fingerprint

_LOCK_SECONDS = 60


def merge_into_table(
    op: str, run: dict[str, Any], swept: list[dict[str, Any]], path: str | os.PathLike[str] | None
) -> Path:
    """Add the entries in `swept` to the op's table. `run` says how and where they were measured."""
    target = runtime.tables_dir() if path is None else Path(path).expanduser()
    if target.suffix != ".json":
        target = target / op / f"{run['arch']}.json"
    real = target.resolve()
    lock = real.with_name(f".{real.name}.lock")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        # The lock is the file's existence, which works on file systems without flock too.
        with filelock.SoftFileLock(lock, timeout=_LOCK_SECONDS):
            _merge(op, run, swept, target)
    except filelock.Timeout:
        raise TimeoutError(f"another export is writing {target}. If none is running, delete {lock}") from None
    except OSError as error:
        error.add_note("Pass export another path, or set SERVING_KERNELS_TABLES to a folder that can be written.")
        raise
    runtime.reload_tables()
    return target


def _merge(op: str, run: dict[str, Any], swept: list[dict[str, Any]], target: Path) -> None:
    arch = run["arch"]
    # A file that is not this op's table raises here, before anything is lost.
    old = read_table(target, op, arch)[0] if target.exists() else {"entries": []}

    run_id = fingerprint(json.dumps(run))[:8]
    new = [entry | {"run": run_id} for entry in swept]
    entries = list({_entry_key(op, entry): entry for entry in [*old["entries"], *new]}.values())
    runs = (old["runs"] if isinstance(old.get("runs"), dict) else {}) | {run_id: run}
    runs = {key: value for key, value in runs.items() if any(entry.get("run") == key for entry in entries)}
    _warn_of_mixed_methods(op, entries, runs, run_id)
    heading = old | {"format": TABLE_FORMAT, "version": TABLE_VERSION, "op": op, "arch": arch, "runs": runs}
    write_atomically(target, _text(heading, entries).encode())


def _warn_of_mixed_methods(op: str, entries: list[dict[str, Any]], runs: dict[str, Any], run_id: str) -> None:
    """`auto` compares the times of a case's back ends, which is unfair if only one was timed in a chain."""
    swept = {_entry_key(op, entry)[1] for entry in entries if entry.get("run") == run_id}
    for entry in entries:
        run = runs.get(str(entry.get("run")))
        is_other = isinstance(run, dict) and run.get("chain") != runs[run_id].get("chain")
        if is_other and _entry_key(op, entry)[1] in swept:
            message = f"the table's {entry['backend']} entries were timed by another method than this sweep"
            warnings.warn(f"{message}, so `auto` may choose the slower back end: sweep that one too", stacklevel=5)
            return


def _entry_key(op: str, entry: dict[str, Any]) -> tuple[str, frozenset[Any]]:
    return entry["backend"], frozenset(effective_case(op, entry["case"]).items())


def _text(heading: dict[str, Any], entries: list[dict[str, Any]]) -> str:
    """Format the table with one entry per line, which is easy to edit and to diff."""
    order = dict.fromkeys(("format", "version", "op", "arch", *heading))
    fields = [f"  {json.dumps(name)}: {json.dumps(heading[name])}," for name in order if name != "entries"]
    rows = ",\n".join(f"    {json.dumps(entry)}" for entry in entries)
    return "\n".join(["{", *fields, '  "entries": [', rows, "  ]", "}", ""])

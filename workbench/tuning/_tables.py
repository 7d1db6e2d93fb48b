"""Write a sweep's choices as the table that `backend="auto"` reads."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from serving_kernels import runtime
from serving_kernels.runtime._files import write_atomically
from serving_kernels.runtime._table_format import FORMAT, VERSION, read_table
from serving_kernels.runtime._tables import whole_case

from .._cases import label
from .._fingerprint import fingerprint
from ._result import Sweep


def export(sweep: Sweep, path: str | os.PathLike[str] | None) -> Path:
    if not sweep.best:
        hint = " The recorded sweep can be exported instead: sweep.recorded.export()." if sweep.recorded else ""
        raise ValueError(f"this sweep of {sweep.op} timed nothing, which takes a GPU, so it has no table.{hint}")
    if sweep.not_storable:
        raise ValueError(f"a table holds only numbers, text and booleans, but {sweep.not_storable[0]} has other values")
    arch = sweep.machine.arch
    target = runtime.tables_dir() if path is None else Path(path).expanduser()
    if target.suffix != ".json":
        target = target / sweep.op / f"{arch}.json"
    # A file that is not this op's table raises here, before anything is lost.
    old = read_table(target, sweep.op, arch)[0] if target.exists() else {"entries": []}

    run = dataclasses.asdict(sweep.machine) | {"timer": sweep.timer, "cache": sweep.cache, "sources": sweep.sources}
    run_id = fingerprint(json.dumps(run))[:8]
    new = [
        {
            "case": sweep.table_cases[label(trial.case)], "backend": trial.impl, "config": trial.config,
            "us": trial.us, "swept": trial.case, "run": run_id,
        }
        for trial in sweep.trials
        if trial.in_table
    ]  # fmt: skip
    entries = list({_place(sweep.op, entry): entry for entry in [*old["entries"], *new]}.values())
    runs = (old["runs"] if isinstance(old.get("runs"), dict) else {}) | {run_id: run}
    runs = {key: value for key, value in runs.items() if any(entry.get("run") == key for entry in entries)}
    heading = old | {"format": FORMAT, "version": VERSION, "op": sweep.op, "arch": arch, "runs": runs}
    write_atomically(target, _text(heading, entries).encode())
    runtime.reload_tables()
    return target


def _place(op: str, entry: dict[str, Any]) -> tuple[str, frozenset[Any]]:
    return entry["backend"], frozenset(whole_case(op, entry["case"]).items())


def _text(heading: dict[str, Any], entries: list[dict[str, Any]]) -> str:
    """One entry a line, which is easy to edit and to compare."""
    order = dict.fromkeys(("format", "version", "op", "arch", *heading))
    fields = [f"  {json.dumps(name)}: {json.dumps(heading[name])}," for name in order if name != "entries"]
    rows = ",\n".join(f"    {json.dumps(entry)}" for entry in entries)
    return "\n".join(["{", *fields, '  "entries": [', rows, "  ]", "}", ""])

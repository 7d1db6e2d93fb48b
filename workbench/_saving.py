"""Benchmarks and sweeps as versioned JSON. docs/formats.md describes it."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serving_kernels.runtime._files import write_atomically
from serving_kernels.runtime._table_format import read_document

from ._machine import Machine
from .timing._floors import Floors
from .timing._result import Bench, Entrant, Timing
from .tuning._result import Sweep, Trial

FORMAT = "kernel-workbench/results"
VERSION = 1


def save(results: Sequence[Bench | Sweep], path: str | os.PathLike[str]) -> None:
    rows = [{"kind": type(result).__name__.lower(), **dataclasses.asdict(result)} for result in results]
    text = json.dumps({"format": FORMAT, "version": VERSION, "results": rows}, separators=(",", ":"))
    # A line for each timing or trial, so that a diff of two runs can be read.
    write_atomically(Path(path).expanduser(), text.replace('{"impl":', '\n{"impl":').encode() + b"\n")


def load(path: str | os.PathLike[str]) -> list[Any]:
    """The `Bench` and `Sweep` results in a file written by their `save` or by `--json`."""
    document = read_document(Path(path).expanduser(), FORMAT, VERSION)
    if not isinstance(document.get("results"), list):
        raise ValueError(f"{path}: results must be a list")
    results = []
    for position, row in enumerate(document["results"]):
        try:
            results.append({"bench": _bench, "sweep": _sweep}[row.pop("kind")](row))
        except KeyError as error:
            raise ValueError(f"{path}: results[{position}] has a missing or unknown {error}") from None
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{path}: results[{position}] is damaged: {error}") from None
    return results


def _bench(row: dict[str, Any]) -> Bench:
    timings = [Timing(**timing) for timing in row["timings"]]
    for position, timing in enumerate(timings):
        for name in ("cold", "warm"):
            samples = getattr(timing, name)
            if not samples or not all(isinstance(sample, (int, float)) and sample > 0 for sample in samples):
                raise ValueError(f"timings[{position}].{name} must be a list of times")
    parts: dict[str, Any] = {
        "machine": Machine(**row["machine"]),
        "floors": row["floors"] and Floors(**row["floors"]),
        "entrants": [Entrant(**entrant) for entrant in row["entrants"]],
        "timings": timings,
    }
    return Bench(**row | parts)


def _sweep(row: dict[str, Any]) -> Sweep:
    parts: dict[str, Any] = {
        "machine": Machine(**row["machine"]),
        "trials": [Trial(**trial) for trial in row["trials"]],
        "recorded": row["recorded"] and _sweep(row["recorded"]),
    }
    return Sweep(**row | parts)

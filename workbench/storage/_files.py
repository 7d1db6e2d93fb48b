"""Save and load results as versioned JSON. docs/formats.md describes the format."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from serving_kernels.tooling import PHASES, read_document, write_atomically

from ..common import Machine, Savable, handles
from ..graph_bench import GenerationComparison, Generations, GraphComparison, StepTiming
from ..timing import Bench, Candidate, Floors, Timing
from ..tuning import Sweep, Trial

FORMAT = "kernel-workbench/results"
VERSION = 1

KINDS = {Bench: "bench", Sweep: "sweep", GraphComparison: "graphs", GenerationComparison: "generations"}


def save(results: Sequence[Savable], path: str | os.PathLike[str]) -> None:
    rows = [{"kind": KINDS[type(result)], **dataclasses.asdict(result)} for result in results]
    text = json.dumps({"format": FORMAT, "version": VERSION, "results": rows}, separators=(",", ":"))
    # A line for each timing or trial, so that a diff of two runs can be read.
    text = re.sub(r'(?={"(?:impl|phase|variant)":)', "\n", text)
    write_atomically(Path(path).expanduser(), text.encode() + b"\n")


@handles("save", Savable)
def _save_one(result: Savable, path: str | os.PathLike[str]) -> None:
    save([result], path)


def load(path: str | os.PathLike[str]) -> list[Any]:
    """Read the list of results from a file that was written by a result's `save` or by `--json`."""
    document = read_document(Path(path).expanduser(), FORMAT, VERSION)
    if not isinstance(document.get("results"), list):
        raise ValueError(f"{path}: results must be a list")
    results, readers = [], {"bench": _bench, "sweep": _sweep, "graphs": _graphs, "generations": _generations}
    for position, row in enumerate(document["results"]):
        try:
            results.append(readers[row.pop("kind")](row))
        except KeyError as error:
            raise ValueError(f"{path}: results[{position}] has a missing or unknown {error}") from None
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{path}: results[{position}] is damaged: {error}") from None
    return results


def _require_times(name: str, samples: Any, count: int | None = None) -> None:
    if not samples or not all(isinstance(sample, (int, float)) and 0 < sample < math.inf for sample in samples):
        raise ValueError(f"{name} must be a list of times")
    if count not in (None, len(samples)):
        raise ValueError(f"{name} has {len(samples)} times but must have {count}")


def _build(kind: Callable[..., Any], row: dict[str, Any], **converted: Any) -> Any:
    return kind(**row | converted | {"machine": Machine(**row["machine"])})


def _bench(row: dict[str, Any]) -> Bench:
    timings = [Timing(**timing) for timing in row["timings"]]
    for position, timing in enumerate(timings):
        for name in ("cold", "warm"):
            _require_times(f"timings[{position}].{name}", getattr(timing, name))
    candidates = [Candidate(**candidate) for candidate in row["entrants"]]
    return _build(Bench, row, floors=row["floors"] and Floors(**row["floors"]), entrants=candidates, timings=timings)


def _sweep(row: dict[str, Any]) -> Sweep:
    trials = [Trial(**trial) for trial in row["trials"]]
    return _build(Sweep, row, trials=trials, recorded=row["recorded"] and _sweep(row["recorded"]))


def _graphs(row: dict[str, Any]) -> GraphComparison:
    timings = [StepTiming(**timing) for timing in row["timings"]]
    for position, timing in enumerate(timings):
        if timing.phase not in PHASES:
            raise ValueError(f"timings[{position}].phase must be {' or '.join(PHASES)}")
        for name in ("off", "on"):
            _require_times(f"timings[{position}].{name}", getattr(timing, name), len(timings[0].off))
    return _build(GraphComparison, row, timings=timings)


def _generations(row: dict[str, Any]) -> GenerationComparison:
    timings = [Generations(**timing) for timing in row["timings"]]
    for position, timing in enumerate(timings):
        counts = timing.counts
        never_rises = len(counts) >= 2 and counts == sorted(counts, reverse=True)
        if not never_rises or any(type(n) is not int or n < 1 for n in counts):
            raise ValueError(f"timings[{position}].counts must be two or more numbers of requests, never rising")
        if not timing.waits or len(timing.waits) != len(timings[0].waits):
            raise ValueError(f"timings[{position}].waits must have a list for each round")
        for waits in timing.waits:
            _require_times(f"a round of timings[{position}].waits", waits, len(counts))
    return _build(GenerationComparison, row, timings=timings)

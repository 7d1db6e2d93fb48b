"""Save and load results as versioned JSON. docs/formats.md describes the format."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serving_kernels.tooling import TABLE_FORMAT, read_document, write_atomically

from ..common import Savable, handles
from ..graph_bench import GenerationComparison, GraphComparison
from ..profiling import Profile
from ..timing import Bench
from ..tuning import Sweep, is_store_line
from ._validation import validated

FORMAT = "kernel-workbench/results"
VERSION = 2  # version 1 lacks the fields on chains and arithmetic, whose defaults describe it

KINDS = {
    Bench: "bench",
    Sweep: "sweep",
    GraphComparison: "graphs",
    GenerationComparison: "generations",
    Profile: "profile",
}


def save(results: Sequence[Savable], path: str | os.PathLike[str]) -> None:
    rows = [{"kind": KINDS[type(result)], **dataclasses.asdict(result)} for result in results]
    text = json.dumps({"format": FORMAT, "version": VERSION, "results": rows}, separators=(",", ":"))
    # A line for each timing or trial, so that a diff of two runs can be read.
    text = re.sub(r'(?={"(?:impl|phase|variant|file)":)', "\n", text)
    _require_no_other_format(target := Path(path).expanduser())
    write_atomically(target, text.encode() + b"\n")


@handles("save", Savable)
def _save_one(result: Savable, path: str | os.PathLike[str]) -> None:
    save([result], path)


def load(path: str | os.PathLike[str]) -> list[Any]:
    """Read the list of results from a file that was written by a result's `save` or by `--json`."""
    document = read_document(Path(path).expanduser(), FORMAT, VERSION)
    if not isinstance(document.get("results"), list):
        raise ValueError(f"{path}: results must be a list")
    results, types = [], {name: kind for kind, name in KINDS.items()}
    for position, row in enumerate(document["results"]):
        name = row.pop("kind", None) if isinstance(row, dict) else None
        if not isinstance(name, str) or name not in types:
            raise ValueError(f"{path}: results[{position}] has a missing or unknown 'kind': {name!r}")
        try:
            results.append(validated(types[name], row))
        except ValueError as error:
            raise ValueError(f"{path}: results[{position}] is damaged: {error}") from None
    return results


def _require_no_other_format(path: Path) -> None:
    """Results may replace any file but a tuned table or a sweep store, which can take hours to measure again."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(200)
        if TABLE_FORMAT.encode() in head or is_store_line(head):
            raise ValueError(
                f"{path} is a tuned table or a sweep store, which results would replace: name another file"
            )

"""What is recorded of the built-in ops, and whether it was measured on the code that ships. Needs no GPU."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from scripts._paths import RECORDED
from serving_kernels.tooling import shipped_tables
from workbench.declaring import Case, Config, distinct, fingerprint, label, plain, producer_of, timed_source
from workbench.model_shapes import cases_of

ARCH = "sm_90"
# Data that the tables are not tuned on, since a call cannot tell it from that of the ops' own cases.
OTHER_DATA: dict[str, dict[str, Any]] = {
    "align_blocks": {"routing": "skewed"},
    "apply_bitmask": {"masks": "random"},
    "sample": {"values": "flat"},
}
# The cases that are timed on that data, if not all.
OTHER_CASES: dict[str, dict[str, Any]] = {"sample": {"dtype": torch.float32, "masks": "none"}}


def selections(op: str) -> dict[str, dict[str, Any]]:
    """The op's files of benchmarks, each with the keywords that select its cases."""
    other = {"other_data.json": OTHER_DATA[op] | OTHER_CASES.get(op, {})} if op in OTHER_DATA else {}
    return {"bench.json": {}} | other


def missing_cases(bench: wb.Bench, selection: dict[str, Any]) -> list[Case]:
    timed = [timing.case for timing in bench.timings]
    return [case for case in cases_of(wb.ops[bench.op], [], selection) if plain(case) not in timed]


def parts(op: wb.Op) -> dict[str, Any]:
    """The functions that a recorded time depends on: the op's inputs and its own implementations."""
    return {"inputs": op.inputs} | {impl.name: impl.function for impl in op if not impl.is_peer}


def part_hash(op: wb.Op, part: str) -> str:
    return fingerprint(parts(op)[part])


def _table(op: wb.Op) -> dict[str, Any]:
    path = shipped_tables[op.name] / f"{ARCH}.json"
    return json.loads(path.read_bytes()) if path.exists() else {"entries": [], "runs": {}}


@functools.cache
def _loaded(path: Path, content: bytes) -> list[Any]:
    """`content` is in the cache's key, because `make regenerate` rewrites the files as it goes."""
    return wb.load(path)


def _results(name: str) -> list[Any]:
    return _loaded(RECORDED / name, (RECORDED / name).read_bytes())


def _sweeps(op: wb.Op) -> list[wb.Sweep]:
    name = f"sweep_{op.name}.json"
    return _results(name) if (RECORDED / name).exists() else []


def _benches(op: wb.Op) -> list[wb.Bench]:
    return [b for name in ("bench.json", "other_data.json") for b in _results(name) if b.op == op.name]


def matches(op: wb.Op) -> bool:
    """Whether the op's shipped table, recorded sweeps and recorded benchmarks all carry the hashes of its source."""
    current = {part: part_hash(op, part) for part in parts(op)}
    stamps = [run["sources"] for run in _table(op)["runs"].values()] + [sweep.sources for sweep in _sweeps(op)]
    results: list[wb.Sweep | wb.Bench] = [*_sweeps(op), *_benches(op)]
    if any(result.chain and result.producer != producer_of(op) for result in results):
        return False
    return all(stamp.items() <= current.items() for stamp in stamps) and not any(map(outdated_cases, _benches(op)))


def measured_calls(op: wb.Op, part: str) -> list[tuple[Case, list[Config]]]:
    """Each case that the op is checked on or was timed on, with the configs of `part` that ran there."""
    calls: list[tuple[str, Case, Config]] = [(part, plain(case), {}) for case in [*op.cases, *op.checks]]
    calls += [(entry["backend"], entry["swept"], entry["config"]) for entry in _table(op)["entries"]]
    calls += [(t.impl, t.case, t.config) for sweep in _sweeps(op) for t in sweep.trials if t.us]
    calls += [(t.impl, t.case, t.config) for bench in _benches(op) for t in bench.timings]
    return [
        (case, distinct(config for name, each, config in calls if (name, each) == (part, case)))
        for case in distinct(case for _, case, _ in calls)
    ]


def outdated_cases(bench: wb.Bench) -> set[str]:
    """The labels of the cases where our source, or the config of one of our back ends, has changed since."""
    op = wb.ops[bench.op]
    own = {candidate.name: candidate.source for candidate in bench.entrants if not candidate.is_peer}
    if any(name not in op.impls or timed_source(op[name]) != source for name, source in own.items()):
        return {label(timing.case) for timing in bench.timings}

    def swept_as(case: dict[str, Any]) -> str:
        return label({name: value for name, value in case.items() if name not in OTHER_DATA.get(op.name, {})})

    # From the sweeps, because building the largest inputs again would take gigabytes.
    sweeps = _sweeps(op)
    table_cases = {
        swept_as(trial.case): sweep.table_cases[label(trial.case)] for sweep in sweeps for trial in sweep.best
    }
    outdated = set()
    for timing in bench.timings:
        if timing.impl not in own or not op[timing.impl].space:
            continue
        if swept_as(timing.case) not in table_cases:
            raise ValueError(f"{op.name} has no recorded sweep at {label(timing.case)}: run `make regenerate` first")
        if timing.config != op[timing.impl]._tuned_at(table_cases[swept_as(timing.case)], bench.machine.arch):
            outdated.add(label(timing.case))
    return outdated

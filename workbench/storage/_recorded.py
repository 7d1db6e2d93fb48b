"""Results from a GPU, to show where there is none. They count only for the very source that was timed."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..declaring import Case, Impl, fingerprint, label, plain, source_of, timed_source
from ..graph_bench import GenerationComparison, GraphComparison
from ..timing import Bench
from ..tuning import Sweep
from ._files import KINDS, Result, load, save

Comparison = TypeVar("Comparison", GraphComparison, GenerationComparison)


def record(result: Bench | Sweep, impls: Sequence[Impl], cases: list[Case]) -> None:
    """Saves into the folder that `$WORKBENCH_RECORD` names, if it is set."""
    if folder := os.environ.get("WORKBENCH_RECORD"):
        subject = fingerprint([impl.name for impl in impls], list(map(label, cases)), result.cache)[:6]
        save([result], Path(folder) / f"{result.op}-{KINDS[type(result)]}-{subject}.json")


def record_comparison(result: GraphComparison | GenerationComparison) -> None:
    """As `record`."""
    if folder := os.environ.get("WORKBENCH_RECORD"):
        stem, subject = "_".join(re.findall(r"\w+", result.name))[:40], fingerprint(result.name, result.source)[:6]
        save([result], Path(folder) / f"{stem}-{KINDS[type(result)]}-{subject}.json")


def _recordings(kind: type[Bench] | type[Sweep], op: str) -> Iterator[Any]:
    return (result for result in _of_kind(kind) if result.op == op)


def _of_kind(kind: type[Result]) -> Iterator[Any]:
    for folder in (Path("recorded"), Path(__file__).parents[1] / "recorded"):
        for path in sorted(folder.glob("*.json")):
            try:
                results = load(path)
            except (ValueError, OSError) as error:
                warnings.warn(f"skipping a recording: {error}", stacklevel=2)
                continue
            yield from (r for r in results if type(r) is kind and r.machine.card)


def recorded_bench(impls: Sequence[Impl], cases: list[Case], cache: str) -> Bench | None:
    """From one run, since times from two cannot be compared."""
    op, names, wanted = impls[0].op, {impl.name for impl in impls}, [plain(case) for case in cases]
    own = {impl.name: impl for impl in [*op, *impls] if not impl.is_peer}
    for bench in _recordings(Bench, op.name):
        sources = {entrant.name: entrant.source for entrant in bench.entrants if not entrant.is_peer}
        timings = [timing for timing in bench.timings if timing.impl in names and timing.case in wanted]
        is_whole = names & own.keys() <= sources.keys() and all(any(t.case == case for t in timings) for case in wanted)
        # Those not asked for count too: one may be a wrapper that calls another.
        if is_whole and all(timed_source(own[name]) == sources[name] for name in sources.keys() & own.keys()):
            entrants = [entrant for entrant in bench.entrants if entrant.name in names]
            asked = tuple(f"{name}{case}:" for name in names for case in ["", *(f" at {label(c)}" for c in wanted)])
            left_out = [reason for reason in bench.left_out if reason.startswith(asked)]
            return dataclasses.replace(
                bench, cache=cache, entrants=entrants, timings=timings, left_out=left_out, recorded=True
            )
    return None


def recorded_sweep(impls: Sequence[Impl], cases: list[Case], cache: str) -> Sweep | None:
    sources, wanted = {impl.name: source_of(impl) for impl in impls}, [plain(case) for case in cases]
    for sweep in _recordings(Sweep, impls[0].op.name):
        trials = [trial for trial in sweep.trials if trial.impl in sources and trial.case in wanted]
        is_whole = all(any(trial.case == case for trial in trials) for case in wanted)
        if is_whole and sweep.cache == cache and sources.items() <= sweep.sources.items():
            return dataclasses.replace(sweep, sources=sources, trials=trials)
    return None


def recorded_trials(impl: Impl, shared: Case) -> Sweep | None:
    """The part of a sweep whose cases have these parameters, whatever their others."""
    source, wanted = source_of(impl), plain(shared).items()
    for sweep in _recordings(Sweep, impl.op.name):
        trials = [t for t in sweep.trials if t.impl == impl.name and wanted <= t.case.items()]
        if trials and sweep.sources.get(impl.name) == source and sweep.cache == impl.op.cache:
            return dataclasses.replace(sweep, sources={impl.name: source}, trials=trials)
    return None


def recorded_or(empty: Comparison) -> Comparison:
    """The recording with the same name and source, if there is one."""
    for result in _of_kind(type(empty)):
        if (result.name, result.source) == (empty.name, empty.source):
            return dataclasses.replace(result, recorded=True)
    return empty

"""Recordings: results from a GPU that are shown on a machine without one, if the source is exactly what was timed."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..common import Savable
from ..declaring import Case, Impl, Op, fingerprint, label, plain, producer_of, source_of, timed_source
from ..graph_bench import GenerationComparison, GraphComparison
from ..profiling import Profile
from ..timing import Bench
from ..tuning import Sweep
from ._files import KINDS, load

Comparison = TypeVar("Comparison", GraphComparison, GenerationComparison)

_SHIPPED = Path(__file__).parents[1] / "recorded"


def record(result: Bench | Sweep, impls: Sequence[Impl], cases: list[Case]) -> None:
    _record(result, result.op, [impl.name for impl in impls], list(map(label, cases)), result.method)


def record_comparison(result: GraphComparison | GenerationComparison) -> None:
    _record(result, "_".join(re.findall(r"\w+", result.name))[:40], result.name, result.source)


def record_profile(result: Profile) -> None:
    _record(result, result.op, result.impl, label(result.case), label(result.config), result.cache)


def _record(result: Savable, stem: str, *subject: Any) -> None:
    """Save into the folder that `$WORKBENCH_RECORD` names, if it is set. A hash of `subject` ends the file name."""
    if folder := os.environ.get("WORKBENCH_RECORD"):
        result.save(Path(folder) / f"{stem}-{KINDS[type(result)]}-{fingerprint(*subject)[:6]}.json")


def _recordings(kind: type[Any], **fields: Any) -> Iterator[Any]:
    """Yield the recordings of this type that have these field values."""
    # Loading all the shipped files is slow, and one that never mentions the subject has nothing on it.
    subject = json.dumps(fields.get("op", fields.get("name"))).encode()
    shipped = [path for path in sorted(_SHIPPED.glob("*.json")) if subject in path.read_bytes()]
    for path in [*sorted(Path("recorded").glob("*.json")), *shipped]:
        try:
            results = load(path)
        except (ValueError, OSError) as error:
            warnings.warn(f"skipping a recording: {error}", stacklevel=2)
            continue
        yield from (r for r in results if type(r) is kind and r.machine.card and fields.items() <= vars(r).items())


def recorded_bench(impls: Sequence[Impl], cases: list[Case], cache: str, chain: bool) -> Bench | None:
    """Find one recorded run that covers all the cases. Times from different runs cannot be compared.

    If no run has the times in this chain, one with times back to back serves, and says so.
    """
    op, names, wanted = impls[0].op, {impl.name for impl in impls}, [plain(case) for case in cases]
    own = {impl.name: impl for impl in [*op, *impls] if not impl.is_peer}
    chained = (cache, producer_of(op))

    def has_chain(bench: Bench) -> bool:
        return all(timing.chain for timing in bench.timings) and (bench.cache, bench.producer) == chained

    for bench in sorted(_recordings(Bench, op=op.name), key=has_chain, reverse=True):
        sources = {candidate.name: candidate.source for candidate in bench.entrants if not candidate.is_peer}
        timings = [timing for timing in bench.timings if timing.impl in names and timing.case in wanted]
        has_cases = all(any(timing.case == case for timing in timings) for case in wanted)
        is_complete = has_cases and names & own.keys() <= sources.keys()
        # The implementations that were not asked for must match too, since one may be a wrapper that calls another.
        if is_complete and all(timed_source(own[name]) == sources[name] for name in sources.keys() & own.keys()):
            candidates = [candidate for candidate in bench.entrants if candidate.name in names]
            asked = tuple(f"{name}{case}:" for name in names for case in ["", *(f" at {label(c)}" for c in wanted)])
            left_out = [reason for reason in bench.left_out if reason.startswith(asked)]
            timings = timings if has_chain(bench) else [replace(timing, chain=[]) for timing in timings]
            bench = replace(bench, cache=cache, chain=chain and has_chain(bench), recorded=True)
            return replace(bench, entrants=candidates, timings=timings, left_out=left_out)
    return None


def _sweeps(op: Op, cache: str, chain: bool) -> list[Sweep]:
    """The op's recorded sweeps, first those with the method that was asked for. Each says which method it used."""
    sweeps = _recordings(Sweep, op=op.name, cache=cache)
    current = [sweep for sweep in sweeps if not sweep.chain or sweep.producer == producer_of(op)]
    return sorted(current, key=lambda sweep: sweep.chain != chain)


def recorded_sweep(impls: Sequence[Impl], cases: list[Case], cache: str, chain: bool) -> Sweep | None:
    sources, wanted = {impl.name: source_of(impl) for impl in impls}, [plain(case) for case in cases]
    for sweep in _sweeps(impls[0].op, cache, chain):
        trials = [trial for trial in sweep.trials if trial.impl in sources and trial.case in wanted]
        is_complete = all(any(trial.case == case for trial in trials) for case in wanted)
        if is_complete and sources.items() <= sweep.sources.items():
            return replace(sweep, sources=sources, trials=trials)
    return None


def recorded_trials(impl: Impl, shared: Case) -> Sweep | None:
    """Find a recorded sweep, and keep the trials whose cases have the `shared` parameter values."""
    source, wanted = source_of(impl), plain(shared).items()
    for sweep in _sweeps(impl.op, impl.op.cache, chain=True):
        trials = [t for t in sweep.trials if t.impl == impl.name and wanted <= t.case.items()]
        if trials and sweep.sources.get(impl.name) == source:
            return replace(sweep, sources={impl.name: source}, trials=trials)
    return None


def recorded_comparison(empty: Comparison) -> Comparison:
    """Return the recording with the same name and source as `empty`, or else `empty` itself."""
    recording = next(_recordings(type(empty), name=empty.name, source=empty.source), None)
    return empty if recording is None else replace(recording, recorded=True)


def recorded_profile(empty: Profile) -> Profile:
    """Return the recording with the same source, case and cache as `empty` and with its config, or else `empty`."""
    fields = {name: getattr(empty, name) for name in ("op", "impl", "source", "case", "cache")}
    alike = (found for found in _recordings(Profile, **fields) if empty.config.items() <= found.config.items())
    return next((replace(found, recorded=True) for found in alike), empty)

"""Recheck tuned tables against the current code, compilers and GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from serving_kernels.tooling import Entry, read_table, table_paths

from ..checking import run_check
from ..common import Displayable, Machine, Progress, group_by, is_out_of_memory, says_out_of_memory, this_machine
from ..declaring import Case, Impl, Op, distinct, is_source_of, label, narrowed, plain
from ..isolation import WorkerKilled
from ..recorded_calls import declared_case
from ._result import Sweep, SweepFailed
from ._searcher import SweepSettings
from ._sweep import default_store, run_sweep
from ._sweep_timer import CustomTimer

# A table may be 2% off the best, and two runs differ by about as much again.
_BEATEN_RATIO = 1.05


@dataclass(frozen=True)
class Finding:
    """A problem with a table's entry. `kind` is "wrong", "stale" or "beaten", and `entry` names the file and entry."""

    kind: str
    entry: str
    detail: str


@dataclass(frozen=True, repr=False)
class Audit(Displayable):
    """The result of `audit`. Without a GPU `timed` is False, and entries can be wrong or stale but not beaten."""

    op: str
    machine: Machine
    tables: list[str]
    entries: int
    timed: bool
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """True if no entry is wrong, stale or beaten."""
        return not self.findings


@dataclass(frozen=True)
class _TableEntry:
    """An entry of a table, with the implementation and the case that it was swept on."""

    entry: Entry
    impl: Impl
    case: Case
    chain: bool


def run_audit(op: Op, table: Path | None, progress: Progress, timer: CustomTimer | None = None) -> Audit:
    machine = this_machine()
    paths = [table] if table else table_paths(op.name, machine.arch)
    timed = torch.cuda.is_available() or timer is not None
    findings: list[Finding] = []
    count = 0
    for path in paths:
        document, entries = read_table(path, op.name, machine.arch)
        count += len(entries)
        subjects = []
        for entry, raw in zip(entries, document["entries"], strict=True):
            try:
                subjects.append(_resolve_entry(op, entry, raw, _was_timed_in_a_chain(document, raw)))
                _require_current(subjects[-1].impl, document, raw)
            except (ValueError, KeyError) as error:
                findings.append(Finding("stale", entry.origin, error.args[0]))
        wrong = _find_wrong(op, subjects, progress)
        findings += wrong
        correct = [subject for subject in subjects if subject.entry.origin not in {finding.entry for finding in wrong}]
        # An entry is judged by the method that chose it.
        for alike in group_by(correct if timed else [], lambda subject: subject.chain).values():
            findings += _find_beaten(op, alike, timer, progress)
    return Audit(op.name, machine, list(map(str, paths)), count, timed, findings)


def _resolve_entry(op: Op, entry: Entry, raw: dict[str, Any], chain: bool) -> _TableEntry:
    impl = op[entry.backend]
    if unknown := entry.config.keys() - impl.space.keys():
        raise ValueError(f"{impl.name} has no {min(unknown)} to tune")
    swept = raw.get("swept", None if op.table_case else entry.case)
    if not isinstance(swept, dict):
        raise ValueError("it does not say which case it was swept on")
    return _TableEntry(entry, impl, narrowed(op.cases, op.checks, declared_case(op, swept))[0], chain)


def _was_timed_in_a_chain(document: dict[str, Any], raw: dict[str, Any]) -> bool:
    try:
        return document["runs"][raw["run"]]["chain"] is True
    except (KeyError, TypeError):
        return False


def _require_current(impl: Impl, document: dict[str, Any], raw: dict[str, Any]) -> None:
    try:
        source = document["runs"][raw["run"]]["sources"][impl.name]
    except (KeyError, TypeError):
        raise ValueError("it does not say which source it was swept on") from None
    if not is_source_of(impl, source):
        raise ValueError(f"the source of {impl.name} has changed since it was swept")


def _find_wrong(op: Op, subjects: list[_TableEntry], progress: Progress) -> list[Finding]:
    findings, on_gpu = [], torch.cuda.is_available()
    for group in group_by(subjects, lambda subject: (subject.impl.name, label(subject.entry.config))).values():
        cases = distinct([*(subject.case for subject in group), *op.checks])
        try:
            run_check([group[0].impl], cases, group[0].entry.config, progress, isolate=on_gpu, thorough=True)
        except WorkerKilled:
            raise
        except Exception as error:
            if is_out_of_memory(error):  # running out of memory says nothing about the entry
                raise torch.OutOfMemoryError(f"cannot audit {group[0].entry.origin}: {error}") from error
            findings += [Finding("wrong", subject.entry.origin, str(error)) for subject in group]
    return findings


def _find_beaten(op: Op, subjects: list[_TableEntry], timer: CustomTimer | None, progress: Progress) -> list[Finding]:
    impls = list(dict.fromkeys(subject.impl for subject in subjects))
    incumbents = {(s.impl.name, label(s.case)): dict(s.entry.config) for s in subjects}
    settings = SweepSettings(impls, op.cache, timer=timer, incumbents=incumbents, chain=subjects[0].chain)

    def swept(batch: list[_TableEntry], fresh: bool) -> list[Finding]:
        cases, store = distinct(subject.case for subject in batch), default_store(op.name)
        try:
            result = run_sweep(settings, cases, store, progress, fresh=fresh)
        except SweepFailed as failure:
            result = failure.sweep
        return [finding for subject in batch if (finding := _finding_for(subject, subjects, result))]

    # Among hundreds of entries a few are beaten by chance, so each of those is swept a second time.
    findings = swept(subjects, fresh=False)
    beaten = {finding.entry for finding in findings if finding.kind == "beaten"}
    losers = [subject for subject in subjects if subject.entry.origin in beaten]
    certain = [finding for finding in findings if finding.entry not in beaten]
    return certain + (swept(losers, fresh=True) if losers else [])


def _finding_for(subject: _TableEntry, subjects: list[_TableEntry], result: Sweep) -> Finding | None:
    trials = [trial for trial in result.trials if trial.case == plain(subject.case)]
    own = next((trial for trial in trials if trial.is_incumbent and trial.impl == subject.impl.name), None)
    if own is None:
        return None  # too large for the interpreter
    if own.us is None:
        if says_out_of_memory(own.reason):
            raise torch.OutOfMemoryError(f"cannot audit {subject.entry.origin}: {own.reason}")
        if own.cause == "killed":
            raise WorkerKilled("abort", f"cannot audit {subject.entry.origin}: {own.reason}")
        return Finding("wrong", subject.entry.origin, f"{own.cause}: {own.reason}")
    # The entry that `auto` chooses must also be as fast as the other back ends.
    is_auto = subject.entry.us == min(other.entry.us for other in subjects if other.case == subject.case)
    competitors = [trial for trial in trials if trial.is_winner and (is_auto or trial.impl == own.impl)]
    best = min(competitors, key=lambda trial: trial.us or 0)
    if best.us and own.us > _BEATEN_RATIO * best.us:
        detail = f"{own.us:.2f} us, where {best.impl}({label(best.config)}) takes {best.us:.2f} us"
        return Finding("beaten", subject.entry.origin, detail)
    return None

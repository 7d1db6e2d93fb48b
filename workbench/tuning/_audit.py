"""Recheck tuned tables against the code, the compilers and the card of today."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from serving_kernels.tooling import Entry, read_table, table_paths

from ..checking import run_check
from ..common import Machine, Progress, Shown, is_out_of_memory, says_out_of_memory, this_machine
from ..declaring import Case, Impl, Op, distinct, is_source_of, label, narrowed, plain
from ._result import Sweep, SweepFailed
from ._sweep import default_store, make_plan, run_sweep
from ._sweep_timer import CustomTimer

# A table allows itself 2%, and two runs differ by about as much again.
_BEATEN = 1.05


@dataclass(frozen=True)
class Finding:
    """`kind` is "wrong", "stale" or "beaten". `entry` names the file and the entry."""

    kind: str
    entry: str
    detail: str


@dataclass(frozen=True, repr=False)
class Audit(Shown):
    """Without a GPU, `timed` is False: entries can be found wrong or stale, but not beaten."""

    op: str
    machine: Machine
    tables: list[str]
    entries: int
    timed: bool
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not self.findings


@dataclass(frozen=True)
class _Subject:
    entry: Entry
    impl: Impl
    case: Case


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
                subjects.append(_subject(op, entry, raw))
                _require_current(subjects[-1].impl, document, raw)
            except (ValueError, KeyError) as error:
                findings.append(Finding("stale", entry.origin, error.args[0]))
        wrong = _wrong(op, subjects, progress)
        findings += wrong
        sound = [subject for subject in subjects if subject.entry.origin not in {finding.entry for finding in wrong}]
        if timed and sound:
            findings += _beaten(op, sound, timer, progress)
    return Audit(op.name, machine, list(map(str, paths)), count, timed, findings)


def _subject(op: Op, entry: Entry, raw: dict[str, Any]) -> _Subject:
    impl = op[entry.backend]
    if unknown := entry.config.keys() - impl.space.keys():
        raise ValueError(f"{impl.name} has no {min(unknown)} to tune")
    swept = raw.get("swept", None if op.table_case else entry.case)
    if not isinstance(swept, dict):
        raise ValueError("it does not say which case it was swept on")
    return _Subject(entry, impl, narrowed(op.cases, op.checks, swept)[0])


def _require_current(impl: Impl, document: dict[str, Any], raw: dict[str, Any]) -> None:
    try:
        source = document["runs"][raw["run"]]["sources"][impl.name]
    except (KeyError, TypeError):
        raise ValueError("it does not say which source it was swept on") from None
    if not is_source_of(impl, source):
        raise ValueError(f"the source of {impl.name} has changed since it was swept")


def _wrong(op: Op, subjects: list[_Subject], progress: Progress) -> list[Finding]:
    by_config: dict[tuple[str, str], list[_Subject]] = {}
    for subject in subjects:
        by_config.setdefault((subject.impl.name, label(subject.entry.config)), []).append(subject)
    findings = []
    for group in by_config.values():
        cases = distinct([*(subject.case for subject in group), *op.checks])
        try:
            run_check([group[0].impl], cases, group[0].entry.config, None, torch.cuda.is_available(), True, progress)
        except Exception as error:
            if is_out_of_memory(error):  # says nothing about the entry
                raise torch.OutOfMemoryError(f"cannot audit {group[0].entry.origin}: {error}") from error
            findings += [Finding("wrong", subject.entry.origin, str(error)) for subject in group]
    return findings


def _beaten(op: Op, subjects: list[_Subject], timer: CustomTimer | None, progress: Progress) -> list[Finding]:
    impls = list(dict.fromkeys(subject.impl for subject in subjects))
    incumbents = {(s.impl.name, label(s.case)): dict(s.entry.config) for s in subjects}
    plan = make_plan(impls, cache=op.cache, timer=timer, incumbents=incumbents)

    def swept(those: list[_Subject], fresh: bool) -> list[Finding]:
        cases, store = distinct(subject.case for subject in those), default_store(op.name)
        try:
            result = run_sweep(plan, cases, store, fresh=fresh, budget=None, on_ray=False, progress=progress)
        except SweepFailed as failure:
            result = failure.sweep
        return [finding for subject in those if (finding := _compare(subject, subjects, result))]

    # Among hundreds of entries a few lose by chance, so each loser gets a second sweep.
    findings = swept(subjects, fresh=False)
    doubted = {finding.entry for finding in findings if finding.kind == "beaten"}
    losers = [subject for subject in subjects if subject.entry.origin in doubted]
    certain = [finding for finding in findings if finding.entry not in doubted]
    return certain + (swept(losers, fresh=True) if losers else [])


def _compare(subject: _Subject, subjects: list[_Subject], result: Sweep) -> Finding | None:
    trials = [trial for trial in result.trials if trial.case == plain(subject.case)]
    own = next((trial for trial in trials if trial.is_incumbent and trial.impl == subject.impl.name), None)
    if own is None:
        return None  # too large for the interpreter
    if own.us is None:
        if says_out_of_memory(own.reason):
            raise torch.OutOfMemoryError(f"cannot audit {subject.entry.origin}: {own.reason}")
        return Finding("wrong", subject.entry.origin, f"{own.cause}: {own.reason}")
    # The entry that `auto` takes must also hold against the other back ends.
    is_auto = subject.entry.us == min(other.entry.us for other in subjects if other.case == subject.case)
    rivals = [trial for trial in trials if trial.is_winner and (is_auto or trial.impl == own.impl)]
    best = min(rivals, key=lambda trial: trial.us or 0)
    if best.us and own.us > _BEATEN * best.us:
        detail = f"{own.us:.2f} us, where {best.impl}({label(best.config)}) takes {best.us:.2f} us"
        return Finding("beaten", subject.entry.origin, detail)
    return None

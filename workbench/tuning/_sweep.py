"""Run a sweep: search each case, then give the configs that would ship the whole check."""

import math
import time
from collections.abc import Callable
from typing import Any

from serving_kernels import runtime

from .._cases import Case, Config, distinct, label, plain
from .._fingerprint import fingerprint, source_of, specification_of
from .._inputs import small_cases
from .._op import Impl
from .._progress import Progress
from ._executors import Here, Job, OnRay
from ._result import Sweep, SweepFailed, Trial
from ._searcher import Candidate, Plan, identity
from ._space import refuse_if_huge
from ._standings import Standings
from ._store import Record, Store
from ._sweep_timer import CustomTimer


def default_store(op: str) -> Store:
    return Store(runtime.cache_dir() / "sweeps" / f"{op}.jsonl")


def make_plan(
    impls: list[Impl],
    *,
    cache: str,
    timer: CustomTimer | None = None,
    where: Callable[..., Any] | None = None,
    timeout: float = 60.0,
    thorough: bool = True,
    incumbents: dict[tuple[str, str], Config] | None = None,
) -> Plan:
    for impl in impls:
        refuse_if_huge(impl)
    specification = specification_of(impls[0].op)
    sources = {impl.name: f"{source_of(impl)}-{specification}" for impl in impls}
    timer_name = "cuda graph" if timer is None else f"custom {fingerprint(timer)}"
    return Plan(impls, sources, cache, timer_name, timer, where, timeout, thorough, incumbents or {})


class _Run:
    """Stores each record as it arrives."""

    def __init__(self, executor: Here | OnRay, store: Store, fresh: bool, deadline: float, progress: Progress) -> None:
        self._executor, self._store, self._deadline, self._progress = executor, store, deadline, progress
        self._known = {} if fresh else store.read()
        self._from_before = dict(self._known)
        self.reused: set[str] = set()
        self.standings = Standings()
        self.table_cases: dict[str, dict[str, Any]] = {}

    def __call__(self, jobs: list[Job]) -> None:
        for record in self._executor.run(jobs, self._known, self._deadline):
            self.standings.add(record)
            if record["kind"] == "agenda":
                self.table_cases[label(record["case"])] = record["table_case"]
                self._progress.expect(len(record["candidates"]))
            else:
                self._keep(record)

    def _keep(self, record: Record) -> None:
        key = record["key"]
        if self._known.get(key) != record:
            self._known[key] = record
            self._store.append(record)
        if record["kind"] == "trial":
            self._progress.advance()
            if self._from_before.get(key) == record:
                self.reused.add(key)


def sweep(
    plan: Plan,
    cases: list[Case],
    store: Store,
    *,
    fresh: bool,
    budget: float | None,
    on_ray: bool,
    progress: Progress,
) -> Sweep:
    started, op = time.monotonic(), plan.impls[0].op
    with OnRay(plan) if on_ray else Here(plan) as executor:
        on_cpu = executor.machine.card is None
        awkward = distinct([*op.checks, cases[0]])
        if on_cpu:
            cases, awkward = small_cases(op, cases), small_cases(op, awkward)
        run = _Run(executor, store, fresh, started + (budget or math.inf), progress)
        standings, labels = run.standings, [label(case) for case in cases]

        def search() -> None:
            barred = set(standings.barred())
            # Without a GPU only the first case is interpreted whatever it costs.
            run([("search", (case, barred, on_cpu and i > 0)) for i, case in enumerate(cases)])

        search()
        while True:
            if standings.has_barred_finalist():
                search()
                continue
            trials = standings.trials(labels)
            if not _unverified(standings, [t for t in trials if t.is_winner or t.in_table]):
                break
            # After one failure others are likely, and finding them one final at a time would be slow.
            any_failed = any(verdict["status"] == "rejected" for verdict in standings.verdicts.values())
            due = [t for t in trials if t.is_winner or t.in_table or (any_failed and t.status == "confirmed")]
            run([("verify", (_unverified(standings, due), awkward))])

    sources = {impl.name: source_of(impl) for impl in plan.impls}
    seconds = round(time.monotonic() - started, 1)
    result = Sweep(
        op.name,
        executor.machine,
        plan.timer_name,
        plan.cache,
        sources,
        trials,
        run.table_cases,
        len(run.reused),
        seconds,
    )
    for case in cases:
        of_case = [trial for trial in trials if trial.case == plain(case)]
        if all(trial.status == "rejected" for trial in of_case):
            reasons = "\n".join(f"  {t.impl}({label(t.config)}): {t.cause}: {t.reason}" for t in of_case[:5])
            raise SweepFailed(
                f"all {len(of_case)} configs of {op.name} were rejected at {label(case)}:\n{reasons}", result
            )
    return result


def _unverified(standings: Standings, trials: list[Trial]) -> list[Candidate]:
    keys = dict.fromkeys(identity(trial.impl, trial.config) for trial in trials)
    return [standings.candidates[key] for key in keys if key not in standings.verdicts]

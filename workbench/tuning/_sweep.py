"""Run a sweep: search each case, then give the configs that would ship the whole check."""

import math
import time
from collections.abc import Callable
from typing import Any

from serving_kernels import runtime

from ..common import Progress
from ..declaring import (
    Case,
    Config,
    Impl,
    distinct,
    exact_fingerprint,
    fingerprint,
    label,
    plain,
    source_of,
    specification_of,
)
from ._executors import Here, Job, OnRay
from ._ranking import Ranking
from ._result import Sweep, SweepFailed
from ._searcher import Plan
from ._shortlist import Candidate, identity
from ._space import refuse_if_huge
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
    sources = {impl.name: exact_fingerprint(impl.function, *specification_of(impl.op)) for impl in impls}
    timer_name = "cuda graph" if timer is None else f"custom {fingerprint(timer)}"
    return Plan(impls, sources, cache, timer_name, timer, where, timeout, thorough, incumbents or {})


class _Run:
    """Stores each record as it arrives."""

    def __init__(self, executor: Here | OnRay, store: Store, fresh: bool, deadline: float, progress: Progress) -> None:
        self._executor, self._store, self._deadline, self._progress = executor, store, deadline, progress
        self._known = {} if fresh else {k: r for k, r in store.read().items() if not r.get("transient")}
        self._from_before = dict(self._known)
        self.reused: set[str] = set()
        self.ranking = Ranking()
        self.table_cases: dict[str, dict[str, Any]] = {}

    def __call__(self, jobs: list[Job]) -> None:
        for record in self._executor.run(jobs, self._known, self._deadline):
            self.ranking.add(record)
            if record["kind"] == "agenda":
                self.table_cases[label(record["case"])] = record["table_case"]
                self._progress.expect(len(record["candidates"]))
                for candidate in record["candidates"]:
                    self._progress.note(self.ranking.so_far(record["case"], candidate))
            else:
                self._keep(record)

    def _keep(self, record: Record) -> None:
        key = record["key"]
        if self._known.get(key) != record:
            self._known[key] = record
            self._store.append(record)
        if record["kind"] == "trial":
            self._progress.advance()
            self._progress.note(self.ranking.so_far(record["case"], (record["impl"], record["config"])))
            if self._from_before.get(key) == record:
                self.reused.add(key)


def run_sweep(
    plan: Plan, cases: list[Case], store: Store, *, fresh: bool, budget: float | None, on_ray: bool, progress: Progress
) -> Sweep:
    started, op = time.monotonic(), plan.impls[0].op
    with OnRay(plan) if on_ray else Here(plan) as executor:
        on_cpu = executor.machine.card is None
        swept = executor.small_cases(cases) if on_cpu else cases
        awkward = executor.small_cases(op.checks) if on_cpu and op.checks else op.checks
        run = _Run(executor, store, fresh, started + (budget or math.inf), progress)
        ranking = run.ranking
        while True:
            # Without a GPU only the first case is interpreted whatever it costs.
            run([("search", (case, set(ranking.barred()), on_cpu and i > 0)) for i, case in enumerate(swept)])
            while not ranking.has_barred_finalist() and (due := _unverified(ranking, swept, awkward)):
                run([("verify", (due,))])
            if not ranking.has_barred_finalist():
                break

    configs = [config for _, config in ranking.candidates.values()]
    result = Sweep(
        op.name,
        executor.machine,
        plan.timer_name,
        plan.cache,
        sources={impl.name: source_of(impl) for impl in plan.impls},
        trials=ranking.trials(list(map(label, swept))),
        table_cases=run.table_cases,
        too_large=[plain(case) for case in cases if case not in swept],
        not_storable=sorted({k for config in configs for k, value in plain(config).items() if value != config[k]}),
        reused=len(run.reused),
        seconds=round(time.monotonic() - started, 1),
    )
    for case in swept:
        _require_a_survivor(result, case)
    return result


def _unverified(ranking: Ranking, swept: list[Case], awkward: list[Case]) -> list[tuple[Case, list[Candidate]]]:
    """Each config that would ship, on the op's awkward cases and on those that it won."""
    # After one failure others are likely, and finding them one final at a time would be slow.
    any_failed = any(verdict["status"] == "rejected" for verdict in ranking.verdicts.values())
    trials = ranking.trials(list(map(label, swept)))
    chosen = [t for t in trials if t.is_winner or t.in_table or (any_failed and t.status == "confirmed")]
    due = []
    for case in distinct([*awkward, *swept]):
        keys = dict.fromkeys(identity(t.impl, t.config) for t in chosen if case in awkward or t.case == plain(case))
        if candidates := [ranking.candidates[key] for key in keys if (key, label(case)) not in ranking.verdicts]:
            due.append((case, candidates))
    return due


def _require_a_survivor(result: Sweep, case: Case) -> None:
    trials = [trial for trial in result.trials if trial.case == plain(case)]
    if all(trial.status == "rejected" for trial in trials):
        reasons = "\n".join(f"  {t.impl}({label(t.config)}): {t.cause}: {t.reason}" for t in trials[:5])
        raise SweepFailed(
            f"all {len(trials)} configs of {result.op} were rejected at {label(case)}:\n{reasons}", result
        )

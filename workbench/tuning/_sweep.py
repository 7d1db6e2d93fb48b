"""Run a sweep: search each case, then run the full check on the configs that would go into the table."""

import math
import time
from typing import Any

from serving_kernels import runtime

from ..common import Progress
from ..declaring import Case, distinct, label, plain, source_of
from ._executors import Job, LocalExecutor
from ._ranking import Ranking
from ._ray import RayExecutor
from ._result import Sweep, SweepFailed
from ._searcher import SweepSettings
from ._shortlist import Candidate, config_key
from ._store import Record, Store

Executor = LocalExecutor | RayExecutor

# A local search goes over the cases twice, so that each can start from the winners of those that came after it.
_FIRST_PASS = 0.7  # of the budget


def default_store(op: str) -> Store:
    return Store(runtime.cache_dir() / "sweeps" / f"{op}.jsonl")


class _Run:
    """Runs jobs on the executor, and ranks and stores each record as it arrives."""

    def __init__(self, executor: Executor, store: Store, fresh: bool, progress: Progress) -> None:
        self._executor, self._store, self._progress = executor, store, progress
        self._known = {} if fresh else {k: r for k, r in store.read().items() if not r.get("transient")}
        self._from_before = dict(self._known)
        self.reused: set[str] = set()
        self.ranking = Ranking()
        self.table_cases: dict[str, dict[str, Any]] = {}

    def __call__(self, jobs: list[Job], deadline: float = math.inf) -> None:
        for record in self._executor.run(jobs, self._known, deadline):
            self.ranking.add(record)
            if record["kind"] == "plan":
                self.table_cases[label(record["case"])] = record["table_case"]
                self._progress.expect(len(record["candidates"]))
                for candidate in record["candidates"]:
                    self._progress.note(self.ranking.current_trial(record["case"], candidate))
            else:
                self._keep(record)

    def _keep(self, record: Record) -> None:
        key = record["key"]
        if self._known.get(key) != record:
            self._known[key] = record
            self._store.append(record)
        if record["kind"] == "trial":
            self._progress.advance()
            self._progress.note(self.ranking.current_trial(record["case"], (record["impl"], record["config"])))
            if self._from_before.get(key) == record:
                self.reused.add(key)


def run_sweep(settings: SweepSettings, cases: list[Case], store: Store, progress: Progress, *, fresh: bool) -> Sweep:
    started, op = time.monotonic(), settings.impls[0].op
    with RayExecutor(settings) if settings.on_ray else LocalExecutor(settings) as executor:
        on_cpu = executor.machine.card is None
        swept = executor.small_cases(cases) if on_cpu else cases
        edge_cases = executor.small_cases(op.checks) if on_cpu and op.checks else op.checks
        run, budget = _Run(executor, store, fresh, progress), settings.budget or math.inf
        ranking = run.ranking

        def search(seconds: float) -> None:
            # Without a GPU, only the first case is interpreted however long it takes.
            jobs = [("search", (case, set(ranking.faulty()), on_cpu and i > 0)) for i, case in enumerate(swept)]
            run(jobs, started + seconds)

        if settings.search == "local" and len(swept) > 1 and (not on_cpu or settings.timer):
            search(_FIRST_PASS * budget)
        while True:
            search(budget)
            while not ranking.has_faulty_shortlisted() and (due := _unverified(ranking, swept, edge_cases)):
                run([("verify", (due,))])
            if not ranking.has_faulty_shortlisted():
                break

    configs = [config for _, config in ranking.candidates.values()]
    result = Sweep(
        op.name,
        executor.machine,
        settings.timer_name,
        settings.cache,
        sources={impl.name: source_of(impl) for impl in settings.impls},
        trials=ranking.trials(list(map(label, swept))),
        table_cases=run.table_cases,
        too_large=[plain(case) for case in cases if case not in swept],
        not_storable=sorted({k for config in configs for k, value in plain(config).items() if value != config[k]}),
        reused=len(run.reused),
        seconds=round(time.monotonic() - started, 1),
        chain=settings.chain,
        producer=settings.producer,
        search=settings.search,
    )
    for case in swept:
        _require_a_working_config(result, case)
    return result


def _unverified(ranking: Ranking, swept: list[Case], edge_cases: list[Case]) -> list[tuple[Case, list[Candidate]]]:
    """List the full checks still due: each config for the table, on the op's edge cases and on the cases it won."""
    # After one failure more are likely, and finding them one re-measurement at a time would be slow.
    any_failed = any(verdict["status"] == "rejected" for verdict in ranking.verdicts.values())
    trials = ranking.trials(list(map(label, swept)))
    chosen = [t for t in trials if t.is_winner or t.in_table or (any_failed and t.status == "confirmed")]
    due = []
    for case in distinct([*edge_cases, *swept]):
        relevant = [trial for trial in chosen if case in edge_cases or trial.case == plain(case)]
        keys = dict.fromkeys(config_key(trial.impl, trial.config) for trial in relevant)
        if candidates := [ranking.candidates[key] for key in keys if (key, label(case)) not in ranking.verdicts]:
            due.append((case, candidates))
    return due


def _require_a_working_config(result: Sweep, case: Case) -> None:
    trials = [trial for trial in result.trials if trial.case == plain(case)]
    if all(trial.status == "rejected" for trial in trials):
        reasons = "\n".join(f"  {t.impl}({label(t.config)}): {t.cause}: {t.reason}" for t in trials[:5])
        message = f"all {len(trials)} configs of {result.op} were rejected at {label(case)}:\n{reasons}"
        raise SweepFailed(message, result)

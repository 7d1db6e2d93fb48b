"""Drives the worker through one case at a time, and outlives whatever a config does to it.

It yields a record for every result, stored ones too, so that a sweep is the same whether it ran in one go,
was resumed, or was spread over a cluster.
"""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._cases import Case, Config, label, plain
from .._machine import Machine
from .._op import Impl
from ..checking._check import compile_ahead, examine
from ..isolation import CompilePool, Worker, WorkerLost
from ._rejection import rejection
from ._space import configs
from ._store import Record
from ._sweep_timer import CustomTimer, SweepTimer

Candidate = tuple[str, Config]

# Configs this close to their implementation's best rough time are timed again, side by side.
_FINALIST_MARGIN = 1.03
_MOST_FINALISTS = 32
# Half of these rounds choose the winner, and the other half give the times that are reported.
_FINAL_ROUNDS = 20


@dataclass(frozen=True)
class Plan:
    """`sources` hashes each implementation and its op. `incumbents` is by name and case, where not the usual."""

    impls: list[Impl]
    sources: dict[str, str]
    cache: str
    timer_name: str
    timer: CustomTimer | None
    where: Callable[..., Any] | None
    timeout: float
    thorough: bool
    incumbents: dict[tuple[str, str], Config] = field(default_factory=dict)


def identity(name: str, config: Config) -> tuple[str, str]:
    return name, label(dict(sorted(config.items())))


class Searcher(contextlib.ExitStack):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._worker = self.enter_context(Worker(SweepTimer(plan.impls, plan.cache, plan.timer)))
        self.machine: Machine = self._worker.call("machine")
        self._card_id = self._worker.call("card_id")
        self._pool = self.enter_context(CompilePool(plan.impls, self.machine.arch))
        self._is_timed = self.machine.card is not None or plan.timer is not None

    def _record(self, kind: str, candidates: list[Candidate], cases: list[Case], *extra: object) -> Record:
        """The start of a record. Its key covers everything that could change the result."""
        plan, machine = self._plan, self.machine
        entrants = [(plan.sources[name], *identity(name, config)) for name, config in candidates]
        setting = [machine.card, machine.arch, machine.versions, plan.timer_name, plan.cache]
        text = json.dumps([kind, entrants, [plain(case) for case in cases], setting, extra], sort_keys=True)
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        where = {
            "card": machine.card,
            "card_id": self._card_id,
            "timer": plan.timer_name,
            "cache": plan.cache,
        }
        return {"key": key, "kind": kind, **where}

    def _stored(self, known: dict[str, Record], start: Record) -> Record | None:
        record = known.get(start["key"])
        if record is None or record.get("timeout", math.inf) < self._plan.timeout or record.get("transient"):
            return None
        # Two cards of one model differ by a few percent, so a case's times must all come from one.
        is_elsewhere = record.get("us") is not None and record["card_id"] != self._card_id
        return None if is_elsewhere else record

    def search(
        self,
        known: dict[str, Record],
        seconds: float,
        case: Case,
        barred: set[tuple[str, str]],
        limited: bool,
    ) -> Iterator[Record]:
        deadline = time.monotonic() + seconds
        (stand_ins,), incumbents = self._worker.call("outline", case, False)
        lists = []
        for impl in self._plan.impls:
            incumbent = incumbents[impl.name] | self._plan.incumbents.get((impl.name, label(case)), {})
            lists.append([(impl.name, config) for config in configs(impl, case, incumbent, self._plan.where)])
        # By rank, so that a budget is shared between the implementations.
        ranked = [(rank, each[rank]) for rank in range(max(map(len, lists))) for each in lists if rank < len(each)]
        starts = [
            self._record("trial", [candidate], [case])
            | {"impl": candidate[0], "case": plain(case), "config": plain(candidate[1])}
            for _, candidate in ranked
        ]
        table_case = self._worker.call("table_case", case)
        candidates = [candidate for _, candidate in ranked]
        yield {"kind": "agenda", "case": plain(case), "table_case": table_case, "candidates": candidates}

        stored = [self._stored(known, start) for start in starts]
        fresh = [(name, stand_ins, config) for (_, (name, config)), hit in zip(ranked, stored, strict=True) if not hit]
        self._pool.compile(fresh, self._plan.timeout, deadline - seconds / 2 if seconds < math.inf else math.inf)
        times: dict[str, list[tuple[float, int, Candidate]]] = {impl.name: [] for impl in self._plan.impls}
        for (rank, candidate), start, record in zip(ranked, starts, stored, strict=True):
            rivals = times[candidate[0]]
            if record is None:
                if rank and time.monotonic() > deadline:
                    continue
                record = start | self._try(candidate, case, min((us for us, _, _ in rivals), default=math.inf), limited)
            yield record
            if record.get("us") is not None and identity(*candidate) not in barred:
                rivals.append((record["us"], rank, candidate))
        if finalists := [candidate for rivals in times.values() for candidate in _finalists(rivals)]:
            yield from self._final(known, finalists, case)

    def _try(self, candidate: Candidate, case: Case, best_us: float, limited: bool) -> Record:
        (name, config), timeout = candidate, self._plan.timeout
        self._worker.call("prepare_timing" if self._is_timed else "prepare", case)
        try:
            if self.machine.card is None:
                self._worker.call("compile", name, case, config, timeout=timeout)
            outcome = examine(self._worker, name, case, config, thorough=False, limited=limited, timeout=timeout)
            if outcome.status == "unsupported":
                return {"status": "rejected", "cause": "unsupported", "reason": outcome.reason}
            if outcome.status != "passed" or not self._is_timed:
                return {"status": "passed" if outcome.status == "passed" else "compiled"}
            status, us = self._worker.call("screen", name, case, config, best_us, timeout=timeout)
            return {"status": status, "us": us}
        except Exception as error:
            return rejection(error, timeout)

    def _final(self, known: dict[str, Record], finalists: list[Candidate], case: Case) -> Iterator[Record]:
        start = self._record("final", finalists, [case], self._card_id) | {"case": plain(case)}
        if record := self._stored(known, start):
            yield record
            return
        try:
            samples = self._confirm(finalists, case)
        except WorkerLost:
            # A fault that comes and goes: find whose it is by running each finalist alone.
            survivors = []
            for name, config in finalists:
                try:
                    self._confirm([(name, config)], case)
                    survivors.append((name, config))
                except WorkerLost as lost:
                    about = {"impl": name, "case": plain(case), "config": plain(config)}
                    yield (
                        self._record("trial", [(name, config)], [case]) | about | rejection(lost, self._plan.timeout)
                    )
            if len(survivors) == len(finalists):
                raise
            if survivors:
                yield from self._final(known, survivors, case)
            return
        rows = [{"impl": n, "config": plain(c), "samples": s} for (n, c), s in zip(finalists, samples, strict=True)]
        yield start | {"finalists": rows}

    def _confirm(self, finalists: list[Candidate], case: Case) -> list[list[float]]:
        self._worker.call("prepare_timing", case)
        timeout = self._plan.timeout * (1 + len(finalists))
        return self._worker.call("confirm", finalists, case, _FINAL_ROUNDS, timeout=timeout)

    def verify(
        self, known: dict[str, Record], seconds: float, candidates: list[Candidate], cases: list[Case]
    ) -> Iterator[Record]:
        """The whole check: a table hands its configs to sizes and layouts that were never swept."""
        pending = []
        for name, config in candidates:
            start = self._record("verdict", [(name, config)], cases, self._plan.thorough) | {
                "impl": name,
                "config": plain(config),
            }
            if record := self._stored(known, start):
                yield record
            else:
                pending.append((start, name, config))
        if pending and self.machine.card is not None:
            compile_ahead(self._worker, self._pool, [(name, config) for _, name, config in pending], cases)
        for start, name, config in pending:
            yield start | self._verdict(name, config, cases)

    def _verdict(self, name: str, config: Config, cases: list[Case]) -> Record:
        plan = self._plan
        for case in cases:
            self._worker.call("prepare", case)
            try:
                examine(self._worker, name, case, config, thorough=plan.thorough, timeout=plan.timeout * 4)
            except Exception as error:
                fields = rejection(error, plan.timeout)
                return fields | {"reason": f"at {label(case)}: {fields['reason']}"}
        return {"status": "passed"}


def _finalists(rivals: list[tuple[float, int, Candidate]]) -> list[Candidate]:
    """The closest to the best, and the incumbent, which has rank 0."""
    by_time = sorted(rivals, key=lambda rival: rival[:2])
    close = [rival for rival in by_time[:_MOST_FINALISTS] if rival[0] <= _FINALIST_MARGIN * by_time[0][0]]
    return [candidate for us, rank, candidate in rivals if rank == 0 or (us, rank, candidate) in close]

"""Drives the worker through one case at a time, and outlives whatever a config does to it.

It yields a record for every result, stored ones too, so that a sweep is the same whether it ran in one go,
was resumed, or was spread over a cluster.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..checking import check_case, compile_ahead, small_cases_in
from ..common import Machine
from ..declaring import Case, Config, Impl, exact_fingerprint, label, plain
from ..isolation import CompilePool, Worker
from ._rejection import rejection
from ._shortlist import Candidate, Field, Runner, identity
from ._space import configs
from ._store import Record
from ._sweep_timer import CustomTimer, SweepTimer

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
    incumbents: dict[tuple[str, str], Config]


class Searcher(contextlib.ExitStack):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._worker = self.enter_context(Worker(SweepTimer(plan.impls, plan.cache, plan.timer)))
        self.machine: Machine = self._worker.call("machine")
        self._card_id = self._worker.call("card_id")
        self._pool = self.enter_context(CompilePool(plan.impls, self.machine.arch))
        self._is_timed = self.machine.card is not None or plan.timer is not None

    def small_cases(self, cases: list[Case]) -> list[Case]:
        return small_cases_in(self._worker, cases)

    def _record(self, kind: str, candidates: list[Candidate], case: Case, *extra: object) -> Record:
        """The start of a record. Its key covers everything that could change the result."""
        plan, machine = self._plan, self.machine
        entrants = [(plan.sources[name], name, sorted(config.items())) for name, config in candidates]
        setting = [machine.card, machine.arch, sorted(machine.versions.items()), plan.timer_name, plan.cache]
        key = exact_fingerprint([kind, entrants, sorted(case.items()), setting, extra])
        where = {"card": machine.card, "card_id": self._card_id, "timer": plan.timer_name, "cache": plan.cache}
        who = {} if kind == "final" else {"impl": candidates[0][0], "config": plain(candidates[0][1])}
        return {"key": key, "kind": kind, **who, "case": plain(case), **where}

    def _stored(self, known: dict[str, Record], start: Record) -> Record | None:
        record = known.get(start["key"])
        if record is None or record.get("timeout", math.inf) < self._plan.timeout:
            return None
        # Two cards of one model differ by a few percent, so a case's times must all come from one.
        is_elsewhere = record.get("us") is not None and record["card_id"] != self._card_id
        return None if is_elsewhere else record

    def search(
        self, known: dict[str, Record], seconds: float, case: Case, barred: set[tuple[str, str]], limited: bool
    ) -> Iterator[Record]:
        deadline = time.monotonic() + seconds
        (stand_ins,), incumbents = self._worker.call("outline", case, False)
        lists = []
        for impl in self._plan.impls:
            incumbent = incumbents[impl.name] | self._plan.incumbents.get((impl.name, label(case)), {})
            lists.append([(impl.name, config) for config in configs(impl, case, incumbent, self._plan.where)])
        # By rank, so that a budget is shared between the implementations.
        ranked = [(rank, each[rank]) for rank in range(max(map(len, lists))) for each in lists if rank < len(each)]
        starts = [self._record("trial", [candidate], case) for _, candidate in ranked]
        table_case = self._worker.call("table_case", case)
        candidates = [candidate for _, candidate in ranked]
        yield {"kind": "agenda", "case": plain(case), "table_case": table_case, "candidates": candidates}

        stored = [self._stored(known, start) for start in starts]
        fresh = [(name, stand_ins, config) for (_, (name, config)), hit in zip(ranked, stored, strict=True) if not hit]
        self._pool.compile(fresh, self._plan.timeout, deadline - seconds / 2 if seconds < math.inf else math.inf)
        field = Field()
        self._worker.call("drop_anchor")
        for (rank, candidate), start, record in zip(ranked, starts, stored, strict=True):
            if record is None:
                if rank and time.monotonic() > deadline:
                    continue
                record = start | self._try(candidate, case, field, limited)
            yield record
            if record.get("us") is not None and identity(*candidate) not in barred:
                field.runners.append(Runner(candidate, record["us"], is_incumbent=rank == 0))
        yield from self._finals(known, field, case)

    def _drift(self, field: Field, case: Case) -> float:
        """How much slower the anchor is now than when it was first timed."""
        if field.runners:
            (name, config), first_us = field.runners[0].candidate, field.runners[0].us
            self._worker.call("prepare_timing", case)
            with contextlib.suppress(Exception):  # not the next config's fault; the final finds whose it is
                return self._worker.call("time_anchor", name, case, config, timeout=self._plan.timeout) / first_us
        return 1.0

    def _try(self, candidate: Candidate, case: Case, field: Field, limited: bool) -> Record:
        (name, config), timeout, drift = candidate, self._plan.timeout, self._drift(field, case)
        self._worker.call("prepare_timing" if self._is_timed else "prepare", case)
        try:
            if self.machine.card is None:
                self._worker.call("compile", name, case, config, timeout=timeout)
            outcome = check_case(self._worker, name, case, config, thorough=False, limited=limited, timeout=timeout)
            if outcome.status == "unsupported":
                return {"status": "rejected", "cause": "unsupported", "reason": outcome.reason}
            if outcome.status != "passed" or not self._is_timed:
                return {"status": "passed" if outcome.status == "passed" else "compiled"}
            status, us = self._worker.call("screen", name, case, config, field.best_us(name) * drift, timeout=timeout)
            return {"status": status, "us": round(us / drift, 4)}
        except Exception as error:
            return rejection(error, timeout)

    def _finals(self, known: dict[str, Record], field: Field, case: Case) -> Iterator[Record]:
        """One final, and another if its times show that a lucky leader had kept a rival out of it."""
        most = _MOST_FINALISTS
        met: list[Candidate] = []
        while (finalists := field.finalists(most)) and any(candidate not in met for candidate in finalists):
            start = self._record("final", finalists, case, self._card_id)
            try:
                record = self._stored(known, start) or start | {"finalists": self._confirm(finalists, case)}
            except Exception:
                # A fault that comes and goes: run each finalist alone to find whose it is, and choose again.
                faults = list(self._faults(finalists, case))
                yield from faults
                field.remove(faults)
                met.clear()
                if not faults and not (most := most // 4):  # nobody's: perhaps too many graphs at once
                    raise
            else:
                yield record | {"drift": field.correct(record)}
                met += finalists
                if len(met) >= _MOST_FINALISTS:
                    return  # that many are level, and more would only tie too

    def _faults(self, finalists: list[Candidate], case: Case) -> Iterator[Record]:
        for candidate in finalists:
            try:
                self._confirm([candidate], case)
            except Exception as error:
                yield self._record("trial", [candidate], case) | rejection(error, self._plan.timeout)

    def _confirm(self, finalists: list[Candidate], case: Case) -> list[Record]:
        self._worker.call("prepare_timing", case)
        timeout = self._plan.timeout * (1 + len(finalists))
        samples = self._worker.call("confirm", finalists, case, _FINAL_ROUNDS, timeout=timeout)
        return [{"impl": n, "config": plain(c), "samples": s} for (n, c), s in zip(finalists, samples, strict=True)]

    def verify(
        self, known: dict[str, Record], seconds: float, due: list[tuple[Case, list[Candidate]]]
    ) -> Iterator[Record]:
        """The whole check: a table hands its configs to sizes and layouts that were never swept."""
        pending = []
        for case, candidates in due:
            starts = [self._record("verdict", [candidate], case, self._plan.thorough) for candidate in candidates]
            stored = [self._stored(known, start) for start in starts]
            yield from filter(None, stored)
            pending.append(
                (case, [(c, start) for c, start, hit in zip(candidates, starts, stored, strict=True) if not hit])
            )
        if self.machine.card is not None:
            compile_ahead(self._worker, self._pool, [(case, [c for c, _ in each]) for case, each in pending if each])
        for case, each in pending:
            for candidate, start in each:
                yield start | self._verdict(candidate, case)

    def _verdict(self, candidate: Candidate, case: Case) -> Record:
        plan = self._plan
        self._worker.call("prepare", case)
        try:
            check_case(self._worker, candidate[0], case, candidate[1], thorough=plan.thorough, timeout=plan.timeout * 4)
        except Exception as error:
            return rejection(error, plan.timeout)
        return {"status": "passed"}

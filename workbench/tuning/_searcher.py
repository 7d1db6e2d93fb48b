"""Search one case at a time by driving a worker, which is replaced if a config kills it.

The searcher yields a record for every result, including stored ones, so that a sweep is the same whether it ran in one
go, was resumed, or was spread over a cluster. A record's kind is "plan" (a batch of configs to try), "trial" (a
check and a rough time), "final" (a re-measurement of the shortlist) or "verdict" (a full check).
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ..checking import check_case, compile_ahead, small_cases_in
from ..common import Machine
from ..declaring import Case, Config, Impl, exact_fingerprint, fingerprint, label, plain, producer_of, specification_of
from ..isolation import CompilePool, Worker
from ._batches import exhaustive_batches, local_batches
from ._rejection import rejection
from ._shortlist import Candidate, ConfigKey, RoughTime, RoughTimes, config_key
from ._space import Space, check_space_size
from ._store import Record
from ._sweep_timer import CustomTimer, SweepTimer

# A local search ends among configs that tie, and measuring many of those again would gain nothing.
_MAX_SHORTLIST = {"exhaustive": 32, "local": 8}
# Half of these rounds choose the winner, and the other half give the times that are reported.
_REMEASURE_ROUNDS = 20


@dataclass
class SweepSettings:
    """What to sweep and how. `incumbents` overrides the usual incumbent, by implementation name and case label."""

    impls: list[Impl]
    cache: str
    timer: CustomTimer | None = None
    where: Callable[..., Any] | None = None
    timeout: float = 60.0
    thorough: bool = True
    budget: float | None = None
    on_ray: bool | Literal["gpu", "cpu"] = False
    incumbents: dict[tuple[str, str], Config] = field(default_factory=dict)
    chain: bool = True
    search: str = "exhaustive"

    def __post_init__(self) -> None:
        for impl in self.impls:
            check_space_size(impl, self.search)
        self.sources = {impl.name: exact_fingerprint(impl.function, *specification_of(impl.op)) for impl in self.impls}
        self.timer_name = "cuda graph" if self.timer is None else f"custom {fingerprint(self.timer)}"
        self.chain = self.chain and self.timer is None
        self.producer = producer_of(self.impls[0].op) if self.chain else ""
        # Part of every stored record's key, so that a sweep never reuses a time that was taken another way.
        self.chain_key = ["chain", exact_fingerprint(self.impls[0].op.producer)] if self.chain else []


class Searcher(contextlib.ExitStack):
    def __init__(self, settings: SweepSettings) -> None:
        super().__init__()
        self._settings = settings
        self._worker = self.enter_context(
            Worker(SweepTimer(settings.impls, settings.cache, settings.timer, settings.chain))
        )
        self.machine: Machine = self._worker.call("machine")
        self._gpu_id = self._worker.call("gpu_id")
        self._pool = self.enter_context(CompilePool(settings.impls, self.machine.arch))
        self._is_timed = self.machine.card is not None or settings.timer is not None

    def small_cases(self, cases: list[Case]) -> list[Case]:
        return small_cases_in(self._worker, cases)

    def _header(self, kind: str, candidates: list[Candidate], case: Case, *extra: object) -> Record:
        """A record without its result. Its key covers everything that could change the result."""
        machine, timer, cache = self.machine, self._settings.timer_name, self._settings.cache
        code = [(self._settings.sources[name], name, sorted(config.items())) for name, config in candidates]
        environment = [machine.card, machine.arch, sorted(machine.versions.items()), timer, cache]
        environment += self._settings.chain_key
        key = exact_fingerprint([kind, code, sorted(case.items()), environment, extra])
        conditions: Record = {"card": machine.card, "card_id": self._gpu_id, "timer": timer, "cache": cache}
        conditions["chain"] = self._settings.chain
        subject = {} if kind == "final" else {"impl": candidates[0][0], "config": plain(candidates[0][1])}
        return {"key": key, "kind": kind, **subject, "case": plain(case), **conditions}

    def _stored(self, known: dict[str, Record], header: Record) -> Record | None:
        record = known.get(header["key"])
        if record is None or record.get("timeout", math.inf) < self._settings.timeout:
            return None
        # Two GPUs of the same model differ by a few percent, so all times of a case must come from one GPU.
        is_from_other_gpu = record.get("us") is not None and record["card_id"] != self._gpu_id
        return None if is_from_other_gpu else record

    def search(
        self, known: dict[str, Record], seconds: float, case: Case, faulty: set[ConfigKey], limited: bool
    ) -> Iterator[Record]:
        deadline = time.monotonic() + seconds
        incumbents, table_case = self._worker.call("describe", case)
        spaces = {}
        for impl in self._settings.impls:
            incumbent = incumbents[impl.name] | self._settings.incumbents.get((impl.name, label(case)), {})
            spaces[impl.name] = Space(impl, case, incumbent, self._settings.where)
        rough, times = RoughTimes(), dict[ConfigKey, float | None]()
        self._worker.call("drop_reference")
        for batch in self._batches(spaces, case, known, times):
            yield {"kind": "plan", "case": plain(case), "table_case": table_case, "candidates": batch}
            headers = [self._header("trial", [candidate], case) for candidate in batch]
            stored = [self._stored(known, header) for header in headers]
            # Compiling may take half of the time that is left.
            until = (time.monotonic() + deadline) / 2
            new = [candidate for candidate, record in zip(batch, stored, strict=True) if not record]
            compile_ahead(self._worker, self._pool, [(case, new)], False, self._settings.timeout, until)
            for candidate, header, record in zip(batch, headers, stored, strict=True):
                is_incumbent = candidate[1] == spaces[candidate[0]].incumbent
                if record is None:
                    if not is_incumbent and time.monotonic() > deadline:
                        continue
                    record = header | self._try(candidate, case, rough, limited)
                yield record
                key = config_key(*candidate)
                times[key] = us = None if key in faulty else record.get("us")
                if us is not None:
                    rough.entries.append(RoughTime(candidate, us, is_incumbent))
            if time.monotonic() > deadline:
                break
        yield from self._remeasure_shortlist(known, rough, case)

    def _batches(
        self, spaces: dict[str, Space], case: Case, known: dict[str, Record], times: dict[ConfigKey, float | None]
    ) -> Iterator[list[Candidate]]:
        if self._settings.search != "local":
            return exhaustive_batches(spaces)

        def is_stored(candidate: Candidate) -> bool:
            return self._stored(known, self._header("trial", [candidate], case)) is not None

        batches = local_batches(spaces, case, list(known.values()), is_stored, times)
        # Without times there is nothing to steer by, so only a sample of the space is checked.
        return batches if self._is_timed else itertools.islice(batches, 2)

    def _drift(self, rough: RoughTimes, case: Case) -> float:
        """How much slower the reference config is now than when it was first timed."""
        if rough.entries:
            (name, config), first_us = rough.entries[0].candidate, rough.entries[0].us
            self._worker.call("prepare_timing", case)
            with contextlib.suppress(Exception):  # not the next config's fault; the re-measurement finds the cause
                us = self._worker.call("time_reference", name, case, config, timeout=self._settings.timeout)
                return us / first_us
        return 1.0

    def _try(self, candidate: Candidate, case: Case, rough: RoughTimes, limited: bool) -> Record:
        (name, config), timeout, drift = candidate, self._settings.timeout, self._drift(rough, case)
        self._worker.call("prepare_timing" if self._is_timed else "prepare", case)
        try:
            if self.machine.card is None:
                self._worker.call("compile", name, case, config, timeout=timeout)
            outcome = check_case(self._worker, name, case, config, thorough=False, limited=limited, timeout=timeout)
            if outcome.status == "unsupported":
                return {"status": "rejected", "cause": "unsupported", "reason": outcome.reason}
            if outcome.status != "passed" or not self._is_timed:
                return {"status": "passed" if outcome.status == "passed" else "compiled"}
            best_us = rough.best_us(name) * drift
            status, us = self._worker.call("rough_time", name, case, config, best_us, timeout=timeout)
            return {"status": status, "us": round(us / drift, 4)}
        except Exception as error:
            return rejection(error, timeout)

    def _remeasure_shortlist(self, known: dict[str, Record], rough: RoughTimes, case: Case) -> Iterator[Record]:
        """Re-measure the shortlist. Repeat if the new times show that a noisy rough time had kept a config off it."""
        limit = most = _MAX_SHORTLIST[self._settings.search]
        measured: list[Candidate] = []
        while (shortlist := rough.shortlist(limit)) and any(candidate not in measured for candidate in shortlist):
            header = self._header("final", shortlist, case, self._gpu_id)
            try:
                record = self._stored(known, header) or header | {"finalists": self._remeasure(shortlist, case)}
            except Exception:
                # The fault is intermittent. Run each shortlisted config alone to find it, and shortlist again.
                faults = list(self._faults(shortlist, case))
                yield from faults
                rough.remove(faults)
                measured.clear()
                if not faults and not (limit := limit // 4):  # none fails alone: perhaps too many graphs at once
                    raise
            else:
                yield record | {"drift": rough.correct(record)}
                measured += shortlist
                if len(measured) >= most:
                    return  # that many configs tie, and more would only tie as well

    def _faults(self, shortlist: list[Candidate], case: Case) -> Iterator[Record]:
        for candidate in shortlist:
            try:
                self._remeasure([candidate], case)
            except Exception as error:
                yield self._header("trial", [candidate], case) | rejection(error, self._settings.timeout)

    def _remeasure(self, shortlist: list[Candidate], case: Case) -> list[Record]:
        self._worker.call("prepare_timing", case)
        timeout = self._settings.timeout * (1 + len(shortlist))
        samples = self._worker.call("remeasure", shortlist, case, _REMEASURE_ROUNDS, timeout=timeout)
        return [{"impl": n, "config": plain(c), "samples": s} for (n, c), s in zip(shortlist, samples, strict=True)]

    def verify(
        self, known: dict[str, Record], seconds: float, due: list[tuple[Case, list[Candidate]]]
    ) -> Iterator[Record]:
        """Run the full check, since a table uses its configs for sizes and layouts that were never swept."""
        pending = []
        for case, candidates in due:
            headers = [self._header("verdict", [candidate], case, self._settings.thorough) for candidate in candidates]
            stored = [self._stored(known, header) for header in headers]
            yield from filter(None, stored)
            if missing := [(c, header) for c, header, hit in zip(candidates, headers, stored, strict=True) if not hit]:
                pending.append((case, missing))
        if self.machine.card is not None:
            compile_ahead(self._worker, self._pool, [(case, [c for c, _ in missing]) for case, missing in pending])
        for case, missing in pending:
            for candidate, header in missing:
                yield header | self._full_check(candidate, case)

    def _full_check(self, candidate: Candidate, case: Case) -> Record:
        (name, config), timeout = candidate, self._settings.timeout
        self._worker.call("prepare", case)
        try:
            check_case(self._worker, name, case, config, thorough=self._settings.thorough, timeout=timeout * 4)
        except Exception as error:
            return rejection(error, timeout)
        return {"status": "passed"}

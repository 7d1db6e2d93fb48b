"""Run a benchmark: check every candidate on a case, then time them in interleaved rounds."""

import dataclasses
import functools
import re
import statistics
from collections.abc import Iterable, Sequence

import torch

from serving_kernels.graphs import CaptureError

from ..checking import TIMEOUT, Checker, Mismatch, check_case
from ..common import Progress, bits, interleaved, tensors_in, version_of
from ..declaring import Case, Impl, Inputs, Op, label, plain, producer_of, timed_source
from ..isolation import AnyWorker, WorkerKilled, WorkerLost, make_worker
from ._floors import Floors, measure_floors
from ._flops import arithmetic_of, count_flops, peak_tflops
from ._graph_timer import GraphTimer
from ._launches import count_launches
from ._result import Bench, Candidate, Timing

ROUNDS = 21
_CAPTURES = 3


def bytes_moved(op: Op, inputs: Inputs) -> int:
    if op.nbytes is not None:
        return int(op.nbytes(**inputs))
    given = {id(tensor): tensor for path, tensor in tensors_in(inputs).items() if not op._is_scratch(path)}
    returned = {id(tensor): tensor for tensor in tensors_in(op.reference(**inputs)).values()}
    return sum(tensor.nbytes for tensor in (given | returned).values())


class Timer(Checker):
    """The worker's side of a benchmark or a sweep."""

    def floors(self, arithmetic: set[str]) -> Floors:
        self.release_case()
        return dataclasses.replace(measure_floors(), tflops={name: peak_tflops(name) for name in sorted(arithmetic)})

    def peer_version(self, name: str) -> tuple[str | None, str]:
        """Return the reason why the peer is missing, if it is, and its version otherwise."""
        impl = self.impls[name]
        if reason := impl._missing():
            return reason, ""
        return None, version_of(impl.requires) if impl.requires else ""

    def changed_by_peers(self, case: Case, names: Iterable[str]) -> list[str]:
        """The inputs that these candidates' peers change, although the op does not.

        Unless those are restored, every candidate is timed on what a peer left behind, such as logits that it masked.
        """
        if not (peers := [name for name in names if self.impls[name].is_peer]):
            return []
        inputs = self.inputs(case)
        given = {p: t for p, t in tensors_in(inputs).items() if not (self.op._writes(p) or self.op._is_scratch(p))}
        before = {path: tensor.clone() for path, tensor in given.items()}
        changed = set()
        for name in peers:
            self.launcher(name, case, {})[0](**inputs)
            changed |= {path for path, tensor in given.items() if not torch.equal(bits(tensor), bits(before[path]))}
        return sorted(changed)

    def graph_timer(self, case: Case, cache: str, also_restored: Sequence[str] = ()) -> GraphTimer:
        expected = self.for_case(case).expected
        updated = [*(name for name in expected.written if name not in expected.overwritten), *also_restored]
        returned_bytes = sum(expected.native[name].nbytes for name in expected.returned)
        return GraphTimer(functools.partial(self.inputs, case), cache, updated, returned_bytes, self.op.producer)

    def release_case(self) -> None:
        super().release_case()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # every graph has its own memory pool, which nothing else can reuse

    def launches(self, name: str, case: Case) -> int:
        return count_launches(self.launcher(name, case, {})[0], **self.inputs(case))

    def time(
        self, case: Case, launches: dict[str, int], faults: dict[str, str], rounds: int, chain_cache: str
    ) -> list[Timing]:
        launchers, configs = zip(*(self.launcher(name, case, {}) for name in launches), strict=True)
        samples, changed = {}, self.changed_by_peers(case, launches)
        for cache in ("warm", "cold"):
            torch.cuda.empty_cache()  # the last graphs' memory cannot be freed during a capture
            graph_timer = self.graph_timer(case, cache, changed)
            sized = [(launch, _CAPTURES, graph_timer.calls_for(launch)) for launch in launchers]
            samples[cache] = interleaved([graph_timer.sampler(*each) for each in sized], rounds)
            if cache == "cold":
                host = [round(graph_timer.host_time(launch), 1) for launch in launchers]
            if cache == chain_cache:  # last, since the producer may change the inputs
                samples["chain"] = interleaved([graph_timer.chain_sampler(*each) for each in sized], rounds)
        # The bytes may depend on the data, so take the mean over several fresh sets of inputs.
        seeds = range(len(graph_timer.sets) if self.op.nbytes else 1)
        nbytes = round(statistics.mean(bytes_moved(self.op, self.inputs(case, seed)) for seed in seeds))
        flops = count_flops(self.op, inputs := self.inputs(case))
        return [
            Timing(
                name, plain(case), plain(configs[i] | self.autotuned_config(name, case, {})), nbytes,
                samples["cold"][i], samples["warm"][i], host[i], count, faults.get(name, ""),
                samples["chain"][i], flops, arithmetic_of(self.op, inputs) if flops else "",
            )
            for i, (name, count) in enumerate(launches.items())
        ]  # fmt: skip


def _colour(impl: Impl) -> int:
    siblings = [other.name for other in impl.op if other.is_peer == impl.is_peer]
    return siblings.index(impl.name) if impl.name in siblings else len(siblings)


def run_bench(
    impls: Sequence[Impl],
    cases: list[Case],
    cache: str,
    rounds: int,
    isolate: bool,
    progress: Progress,
    chain: bool = True,
) -> Bench:
    candidates, timings, left_out = [], [], []
    with make_worker(Timer(impls), isolate) as worker:
        for impl in impls:
            missing, source = worker.call("peer_version", impl.name) if impl.is_peer else (None, timed_source(impl))
            if missing:
                left_out.append(f"{impl.name}: {missing}")
            else:
                candidates.append(Candidate(impl.name, impl.is_peer, source, _colour(impl)))
        progress.expect(len(cases))
        for case in cases:
            launches, faults = _check_candidates(worker, candidates, case, left_out)
            if launches:
                timings += worker.call("time", case, launches, faults, rounds, cache, timeout=TIMEOUT * len(launches))
            progress.advance()
        machine, floors = worker.call("machine"), worker.call("floors", {t.arithmetic for t in timings if t.flops})
    op = impls[0].op
    return Bench(op.name, machine, cache, floors, candidates, timings, left_out, chain=chain, producer=producer_of(op))


def _check_candidates(
    worker: AnyWorker, candidates: list[Candidate], case: Case, left_out: list[str]
) -> tuple[dict[str, int], dict[str, str]]:
    """Return the launch counts of the candidates that can be timed, and the mismatches of peers.

    A mismatch in one of the op's own implementations ends the benchmark. A wrong peer is still timed, because leaving
    it out would make the op's own look better.
    """
    launches, faults, at_case = {}, {}, f" at {label(case)}" if case else ""
    for candidate in candidates:
        name = candidate.name
        try:
            try:
                outcome = check_case(worker, name, case, {}, thorough=False)
                if outcome.status != "passed":
                    left_out.append(f"{name}{at_case}: {outcome.reason}")
                    continue
            except Mismatch as mismatch:
                if not candidate.is_peer or mismatch.out_of_bounds:
                    raise
                faults[name] = mismatch.problem
            launches[name] = worker.call("launches", name, case, timeout=TIMEOUT)
        except WorkerKilled:
            raise
        except Exception as error:
            if not candidate.is_peer and isinstance(error, WorkerLost):
                raise Mismatch(str(error), impl=name, case=plain(case)) from None
            if not candidate.is_peer and not isinstance(error, CaptureError):
                raise
            reason = error.problem if isinstance(error, Mismatch) else str(error).strip().partition("\n")[0]
            left_out.append(f"{name}{at_case}: {reason}")
    return launches, faults


def with_case_replaced(left_out: str, words: str) -> str:
    """Put `words` in place of "at CASE" in one of a benchmark's reasons for leaving a candidate out."""
    return re.sub(r" at [^:]*:", f" {words}:", left_out, count=1)

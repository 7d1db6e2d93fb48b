"""Check every entrant on a case, then time them side by side."""

import functools
import statistics
from collections.abc import Sequence

import torch

from serving_kernels.graphs import CaptureError

from ..checking import TIMEOUT, Checker, Mismatch, Runner, check_case
from ..common import Progress, interleaved, tensors_in, version_of
from ..declaring import Case, Impl, Inputs, Op, label, plain, timed_source
from ..isolation import InProcess, Worker, WorkerLost
from ._floors import Floors, measure_floors
from ._graph_timer import GraphTimer
from ._launches import count_launches
from ._result import Bench, Candidate, Timing

ROUNDS = 21
_CAPTURES = 3


def bytes_moved(op: Op, inputs: Inputs) -> int:
    if op.nbytes is not None:
        return int(op.nbytes(**inputs))
    given = {id(tensor): tensor for tensor in tensors_in(inputs).values()}
    returned = {id(tensor): tensor for tensor in tensors_in(op.reference(**inputs)).values()}
    return sum(tensor.nbytes for tensor in (given | returned).values())


class Timer(Checker):
    """The worker's side of a benchmark or a sweep."""

    def floors(self) -> Floors:
        return measure_floors()

    def peer_version(self, name: str) -> tuple[str | None, str]:
        """Why the peer is missing, or else its version."""
        impl = self.impls[name]
        if reason := impl._missing():
            return reason, ""
        return None, version_of(impl.requires) if impl.requires else ""

    def rig(self, case: Case, cache: str) -> GraphTimer:
        expected = self.trials(case).expected
        updated = [name for name in expected.written if name not in expected.overwritten]
        returned_bytes = sum(expected.native[name].nbytes for name in expected.returned)
        return GraphTimer(functools.partial(self.inputs, case), cache, updated, returned_bytes)

    def forget(self) -> None:
        super().forget()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # every graph has a memory pool of its own, which nothing else can use

    def launches(self, name: str, case: Case) -> int:
        return count_launches(self.launcher(name, case, {})[0], **self.inputs(case))

    def time(self, case: Case, launches: dict[str, int], faults: dict[str, str], rounds: int) -> list[Timing]:
        launchers, configs = zip(*(self.launcher(name, case, {}) for name in launches), strict=True)
        samples = {}
        for cache in ("warm", "cold"):
            rig = self.rig(case, cache)
            samples[cache] = interleaved([rig.sampler(launch, _CAPTURES) for launch in launchers], rounds)
        host = [round(rig.host_time(launch), 1) for launch in launchers]
        # From fresh inputs, and from several sets, since the bytes may depend on the data.
        seeds = range(len(rig.sets) if self.op.nbytes else 1)
        nbytes = round(statistics.mean(bytes_moved(self.op, self.inputs(case, seed)) for seed in seeds))
        return [
            Timing(
                name, plain(case), plain(configs[i]), nbytes,
                samples["cold"][i], samples["warm"][i], host[i], count, faults.get(name, ""),
            )
            for i, (name, count) in enumerate(launches.items())
        ]  # fmt: skip


def _colour(impl: Impl) -> int:
    siblings = [other.name for other in impl.op if other.is_peer == impl.is_peer]
    return siblings.index(impl.name) if impl.name in siblings else len(siblings)


def run_bench(
    impls: Sequence[Impl], cases: list[Case], cache: str, rounds: int, isolate: bool, progress: Progress
) -> Bench:
    timer = Timer(impls)
    entrants, timings, left_out = [], [], []
    with Worker(timer) if isolate else InProcess(timer) as runner:
        for impl in impls:
            missing, source = runner.call("peer_version", impl.name) if impl.is_peer else (None, timed_source(impl))
            if missing:
                left_out.append(f"{impl.name}: {missing}")
            else:
                entrants.append(Candidate(impl.name, impl.is_peer, source, _colour(impl)))
        machine, floors = runner.call("machine"), runner.call("floors")
        progress.expect(len(cases))
        for case in cases:
            launches, faults = _admit(runner, entrants, case, left_out)
            if launches:
                timings += runner.call("time", case, launches, faults, rounds, timeout=TIMEOUT * len(launches))
            progress.advance()
    return Bench(impls[0].op.name, machine, cache, floors, entrants, timings, left_out)


def _admit(
    runner: Runner, entrants: list[Candidate], case: Case, left_out: list[str]
) -> tuple[dict[str, int], dict[str, str]]:
    """The launch counts of those that can be timed, and the faults of peers.

    A fault of our own ends the benchmark. A wrong peer is still timed: leaving it out would flatter us.
    """
    launches, faults = {}, {}
    for entrant in entrants:
        name = entrant.name
        try:
            try:
                outcome = check_case(runner, name, case, {}, thorough=False)
                if outcome.status != "passed":
                    left_out.append(f"{name} at {label(case)}: {outcome.reason}")
                    continue
            except Mismatch as mismatch:
                if not entrant.is_peer or mismatch.out_of_bounds:
                    raise
                faults[name] = mismatch.problem
            launches[name] = runner.call("launches", name, case, timeout=TIMEOUT)
        except Exception as error:
            if not entrant.is_peer and isinstance(error, WorkerLost):
                raise Mismatch(str(error), impl=name, case=plain(case)) from None
            if not entrant.is_peer and not isinstance(error, CaptureError):
                raise
            reason = error.problem if isinstance(error, Mismatch) else str(error).strip().partition("\n")[0]
            left_out.append(f"{name} at {label(case)}: {reason}")
    return launches, faults

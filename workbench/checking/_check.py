"""Run every case past every implementation, and stop at the first fault."""

from collections.abc import Callable, Sequence

import torch

from ..common import Progress
from ..declaring import Case, Config, Impl, plain
from ..isolation import CompilePool, InProcess, Worker, WorkerLost
from ._checker import Checker
from ._mismatch import Mismatch
from ._report import CheckReport, Outcome

Runner = Worker | InProcess

# Generous, since it covers a first compile. It is there to end a kernel that never would.
TIMEOUT = 300.0


def check_case(
    runner: Runner,
    name: str,
    case: Case,
    config: Config,
    *,
    thorough: bool,
    limited: bool = False,
    timeout: float = TIMEOUT,
) -> Outcome:
    """`Checker.check_case`, from outside the worker."""
    runner.call("prepare", case)
    try:
        return runner.call("check_case", name, case, config, thorough, limited, timeout=timeout)
    except Mismatch as mismatch:
        if mismatch.out_of_bounds:  # and perhaps further than the guard bands
            runner.discard()
        raise


def small_cases_in(runner: Runner, cases: list[Case]) -> list[Case]:
    """Asked of the worker: making inputs seeds the process's generators, which a notebook may be using meanwhile."""
    return [cases[position] for position in runner.call("small_positions", cases)]


def compile_ahead(runner: Runner, pool: CompilePool, due: Sequence[tuple[Case, Sequence[tuple[str, Config]]]]) -> None:
    """For a thorough check, in which each layout may need its own code."""
    launches = []
    for case, candidates in due:
        layouts, incumbents = runner.call("outline", case, True)
        launches += [(name, inputs, incumbents[name] | config) for name, config in candidates for inputs in layouts]
    pool.compile(launches, TIMEOUT)


def run_check(
    impls: list[Impl],
    cases: list[Case],
    config: Config,
    saved: dict[str, torch.Tensor] | None,
    isolate: bool,
    thorough: bool,
    progress: Progress,
    timeout: float = TIMEOUT,
) -> CheckReport:
    op, on_gpu = impls[0].op, torch.cuda.is_available()
    checker = Checker(impls, saved)
    with Worker(checker) if isolate else InProcess(checker) as runner:
        machine = runner.call("machine")
        runnable = cases if on_gpu or saved else small_cases_in(runner, cases)
        outcomes = [
            Outcome(impl.name, plain(case), "too large") for case in cases if case not in runnable for impl in impls
        ]

        def run(impl: Impl, case: Case, limited: bool) -> Outcome:
            try:
                return check_case(runner, impl.name, case, config, thorough=thorough, limited=limited, timeout=timeout)
            except WorkerLost as lost:
                raise Mismatch(
                    str(lost), impl=impl.name, case=plain(case), config=plain(impl.defaults | config)
                ) from None

        if isolate and on_gpu and len(runnable) > 4:
            own = [impl for impl in impls if not impl.is_peer]
            with CompilePool(own, machine.arch) as pool:
                compile_ahead(runner, pool, [(case, [(impl.name, config) for impl in own]) for case in runnable])
        progress.expect(len(runnable) * len(impls))
        for case in runnable:
            for impl in impls:
                outcomes.append(run(impl, case, limited=not on_gpu))
                progress.advance()
        if not on_gpu:
            for impl in impls:
                _finish_on_cpu(runner, impl, runnable, config, outcomes, run)
    return CheckReport(op.name, machine.card, outcomes)


def _finish_on_cpu(
    runner: Runner,
    impl: Impl,
    cases: list[Case],
    config: Config,
    outcomes: list[Outcome],
    run: Callable[[Impl, Case, bool], Outcome],
) -> None:
    """Run one case however long it takes, if none was small enough, and see that the kernel compiles."""

    def with_status(*statuses: str) -> list[Case]:
        found = [outcome.case for outcome in outcomes if outcome.impl == impl.name and outcome.status in statuses]
        return [case for case in cases if plain(case) in found]

    if not with_status("passed", "compiled") and (skipped := with_status("too large")):
        outcomes.remove(Outcome(impl.name, plain(skipped[0]), "too large"))
        outcomes.append(run(impl, skipped[0], False))
    if not impl.is_peer and (passed := with_status("passed")):
        runner.call("compile", impl.name, passed[0], config)

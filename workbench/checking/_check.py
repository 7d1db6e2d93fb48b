"""Run a check from the parent process: every implementation on every case, up to the first mismatch."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence

import torch

from ..common import Progress, group_by, is_out_of_memory
from ..declaring import Case, Config, Impl, plain
from ..isolation import AnyWorker, CompilePool, WorkerKilled, WorkerLost, make_worker
from ._checker import Checker
from ._layouts import OTHER_LAYOUTS, TRANSPOSED
from ._mismatch import Mismatch
from ._report import CheckReport, Outcome
from ._variants import Refused

# Seconds. The limit is generous because it covers a first compile, and it is only there to end a kernel that hangs.
TIMEOUT = 300.0


def check_case(
    worker: AnyWorker,
    name: str,
    case: Case,
    config: Config,
    *,
    thorough: bool,
    limited: bool = False,
    timeout: float = TIMEOUT,
) -> Outcome:
    """Call `Checker.check_case` in the worker."""
    worker.call("prepare", case)
    try:
        return worker.call("check_case", name, case, config, thorough, limited, timeout=timeout)
    except Mismatch as mismatch:
        if mismatch.out_of_bounds:  # the write may have gone beyond the guard bands
            worker.discard()
        raise


def small_cases_in(worker: AnyWorker, cases: list[Case]) -> list[Case]:
    """Run `small_cases` in the worker. Making inputs seeds the random generators, which a notebook may be using."""
    return [cases[position] for position in worker.call("small_case_indices", cases)]


def compile_ahead(
    worker: AnyWorker,
    pool: CompilePool,
    due: Sequence[tuple[Case, Sequence[tuple[str, Config]]]],
    every_layout: bool = True,
    timeout: float = TIMEOUT,
    deadline: float = math.inf,
) -> None:
    """Compile each (name, config) for its case. Each layout may need different code.

    The pool runs launchers on meta tensors. One that raises there may need real ones, as it does if it calls a C++
    extension. The worker then runs it, and hands its Triton launches to the pool.
    """
    launches, places = [], []
    for index, (case, candidates) in enumerate(due):
        if candidates and time.monotonic() < deadline:
            layouts, incumbents = worker.call("compile_inputs", case, every_layout)
            launches += [(name, inputs, incumbents[name] | config) for name, config in candidates for inputs in layouts]
            places += [(index, position) for position in range(len(candidates)) for _ in layouts]
    failed = dict.fromkeys(places[index] for index in pool.compile(launches, timeout, deadline))
    kernels = []
    for index, group in group_by(failed, lambda place: place[0]).items():
        case, candidates = due[index]
        with contextlib.suppress(WorkerLost):
            kernels += worker.call("triton_launches", case, [candidates[i] for _, i in group], timeout=timeout)
    pool.compile_kernels(kernels, timeout, deadline)


def run_check(
    impls: list[Impl],
    cases: list[Case],
    config: Config,
    progress: Progress,
    *,
    isolate: bool,
    thorough: bool,
    saved: dict[str, torch.Tensor] | None = None,
    timeout: float = TIMEOUT,
    advise: bool = False,
) -> CheckReport:
    """`advise` also looks for what is worth a note, but is no mismatch."""
    on_gpu = torch.cuda.is_available()
    with make_worker(Checker(impls, saved), isolate) as worker:
        machine = worker.call("machine")
        runnable = cases if on_gpu or saved else small_cases_in(worker, cases)
        skipped = [case for case in cases if case not in runnable]
        outcomes = [Outcome(impl.name, plain(case), "too large") for case in skipped for impl in impls]

        def run(impl: Impl, case: Case, limited: bool) -> Outcome:
            try:
                return check_case(worker, impl.name, case, config, thorough=thorough, limited=limited, timeout=timeout)
            except WorkerKilled:
                raise
            except WorkerLost as lost:
                full_config = plain(impl.defaults | config)
                raise Mismatch(str(lost), impl=impl.name, case=plain(case), config=full_config) from None

        def with_status(impl: Impl, *statuses: str) -> list[Case]:
            found = [outcome.case for outcome in outcomes if outcome.impl == impl.name and outcome.status in statuses]
            return [case for case in runnable if plain(case) in found]

        if isolate and on_gpu and len(runnable) > 4:
            own = [impl for impl in impls if not impl.is_peer]
            with CompilePool(own, machine.arch) as pool:
                compile_ahead(worker, pool, [(case, [(impl.name, config) for impl in own]) for case in runnable])
        progress.expect(len(runnable) * len(impls))
        for case, impl in itertools.product(runnable, impls):
            outcomes.append(run(impl, case, limited=not on_gpu))
            progress.advance()
        if not on_gpu:
            for impl in impls:
                # If no case was small enough for the interpreter, run one however long it takes.
                if not with_status(impl, "passed", "compiled") and (too_large := with_status(impl, "too large")):
                    outcomes.remove(Outcome(impl.name, plain(too_large[0]), "too large"))
                    outcomes.append(run(impl, too_large[0], limited=False))
                # A kernel that passes in the interpreter must also compile.
                if not impl.is_peer and (passed := with_status(impl, "passed")):
                    worker.call("compile", impl.name, passed[0], config)
        notes = [f"{outcome.impl}: {note}" for outcome in outcomes for note in outcome.notes]
        for impl in impls:
            if advise and not impl.is_peer and (passed := with_status(impl, "passed")):
                notes += [f"{impl.name}: {note}" for note in _advice(worker, impl, passed, config)]
    return CheckReport(impls[0].op.name, machine.card, outcomes, list(dict.fromkeys(notes)))


def _advice(worker: AnyWorker, impl: Impl, cases: list[Case], config: Config) -> Iterator[str]:
    """Each layout is a call of its own, since a kernel that does not expect it may take the worker down."""
    with contextlib.suppress(Exception):  # a launcher may need its kernels' results, which compiling does not give
        yield from worker.call("overflow_notes", impl.name, cases[0], config, timeout=TIMEOUT)
    wrong, refused = [], []
    layouts = [*(OTHER_LAYOUTS if impl.op._is_adopted else []), *([] if impl.op.contiguous == "rows" else [TRANSPOSED])]
    for layout in layouts:
        try:
            any(worker.call("try_layout", impl.name, case, config, layout, timeout=TIMEOUT) for case in cases)
        except Refused:
            refused.append(layout)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, WorkerKilled):
                raise
            wrong.append(layout)
            if isinstance(error, Mismatch) and error.out_of_bounds:
                worker.discard()
    if wrong:
        yield f"It is wrong or crashes on {', '.join(wrong)}. Callers must not pass those."
    if refused and impl.op._is_adopted:
        yield f"It refuses {', '.join(refused)}."

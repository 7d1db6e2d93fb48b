"""Compile, check and time the selected config, and report each result as soon as it is known."""

import contextlib
import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from serving_kernels import runtime

from ..checking import Checker, CheckReport, Mismatch, run_check
from ..common import Progress, this_arch
from ..declaring import Case, Config, Impl, distinct, plain
from ..disassembly import Assembly, assemble
from ..isolation import Worker
from ..storage import recorded_bench
from ..timing import ROUNDS, Bench, run_bench
from ..tuning import CustomTimer
from ._choices import Selection

CHOSEN = "chosen"
_TIMER_SAMPLES = 3


@dataclass(frozen=True)
class Reading:
    """What is known so far about the config selected in a tuner. `config` includes the incumbent's values.

    `error` is a mismatch or what the launcher raised, in which case there is no time. `timer_us` is the time by the
    tuner's `timer`, which stands in for `bench` without a GPU.
    """

    case: Case
    config: Config
    is_done: bool = False
    assembly: Assembly | None = None
    no_assembly: str = ""
    report: CheckReport | None = None
    error: str = ""
    bench: Bench | None = None
    timer_us: float | None = None
    is_stopped: bool = False
    is_mismatch: bool = False

    def _rejected(self, error: str) -> "Reading":
        return replace(self, error=error, report=None, bench=None, timer_us=None)

    @property
    def _status(self) -> str:
        """The outcome of the selected case alone. Other cases may have passed even if this one was not run."""
        outcomes = self.report.outcomes if self.report is not None else []
        return next((outcome.status for outcome in outcomes if outcome.case == plain(self.case)), "")


@dataclass(frozen=True)
class Options:
    """The arguments of `tuner` that say how to measure."""

    peers: bool
    timeout: float
    timer: CustomTimer | None


class _Probe(Checker):
    """The worker's side of a reading."""

    def assemble(self, name: str, case: Case, config: Config) -> Assembly:
        autotune = functools.partial(self.autotuned_config, name, case, config)
        return assemble(self.impls[name], case, config, this_arch(), autotune)

    def tuned(self, name: str, case: Case) -> Config:
        return self.impls[name]._tuned(self.inputs(case), this_arch())

    def time(self, name: str, case: Case, config: Config, timer: CustomTimer) -> float:
        launch, config = self.launcher(name, case, config)
        run = functools.partial(launch, **self.inputs(case))
        with runtime.interpret():
            return statistics.median(float(timer(run, config)) for _ in range(_TIMER_SAMPLES))


def error_text(error: Exception) -> str:
    return str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"


def readings(selection: Selection, others: list[Impl], options: Options) -> Iterator[Reading]:
    """Yield a reading after each stage. All of the user's code runs in the worker process.

    `others` are the panel's other implementations, whose incumbents are timed alongside.
    """
    impl, case, op = selection.impl, selection.case, selection.impl.op
    reading, has_table = Reading(case, impl.defaults | selection.config), op.table_case or impl._tables
    try:
        with Worker(_Probe([impl])) as worker:
            found = worker.call("assemble", impl.name, case, selection.config, timeout=options.timeout)
        tuned = found.config if has_table else {}
        reading = replace(reading, assembly=found, config=impl.defaults | tuned | selection.config)
    except Exception as error:  # the check reports it too, unless it only means that torch's kernels cannot be shown
        reading = replace(reading, no_assembly=error_text(error))
        if has_table:
            with contextlib.suppress(Exception), Worker(_Probe([impl])) as worker:
                tuned = worker.call("tuned", impl.name, case, timeout=options.timeout)
                reading = replace(reading, config=tuned | selection.config)
    yield reading

    # Without a GPU the selected case may be too large to run, so check its smallest size as well.
    cases = distinct([case, *op.checks, *([] if torch.cuda.is_available() else selection.cases[:1])])
    check = functools.partial(
        run_check, [impl], cases, reading.config, Progress(), isolate=True, timeout=options.timeout
    )
    try:
        # The quick check comes first, so that the time does not have to wait for every layout to compile.
        yield (reading := replace(reading, report=check(thorough=False)))
        yield (reading := _timed(reading, selection, others, options))
        reading = replace(reading, report=check(thorough=True))
    except Exception as error:
        reading = replace(reading._rejected(error_text(error)), is_mismatch=isinstance(error, Mismatch))
    yield replace(reading, is_done=True)


def _timed(reading: Reading, selection: Selection, others: list[Impl], options: Options) -> Reading:
    impl, op, cases = selection.impl, selection.impl.op, [selection.case]
    peers = [each for each in op if options.peers and each.is_peer]
    if torch.cuda.is_available():
        return replace(reading, bench=_bench(selection, reading.config, others, peers, options))
    if options.timer is None:
        recorded = functools.partial(recorded_bench, cases=cases, cache=op.cache, chain=True)
        return replace(reading, bench=(others and recorded([impl, *others, *peers])) or recorded([impl, *peers]))
    if reading._status != "passed":
        return reading
    with Worker(_Probe([impl])) as worker:
        us = worker.call("time", impl.name, selection.case, reading.config, options.timer, timeout=options.timeout)
    return replace(reading, timer_us=us)


def _bench(selection: Selection, config: Config, others: list[Impl], peers: list[Impl], options: Options) -> Bench:
    """The incumbents are timed too, but one that fails or hangs must not be blamed on the chosen config."""
    impl, op, cases = selection.impl, selection.impl.op, [selection.case]
    chosen = Impl(op, CHOSEN, functools.partial(impl.function, **config)) if selection.config else impl
    incumbents = [each for each in [impl, *others] if each is not chosen and _works(each, cases, options)]
    own = sorted([chosen, *incumbents], key=lambda each: each is not impl)
    if incumbents:
        with contextlib.suppress(Exception):
            return run_bench([*own, *peers], cases, op.cache, ROUNDS, True, Progress())
    return run_bench([chosen, *peers], cases, op.cache, ROUNDS, True, Progress())


def _works(impl: Impl, cases: list[Case], options: Options) -> bool:
    with contextlib.suppress(Exception):
        return bool(run_check([impl], cases, {}, Progress(), isolate=True, thorough=False, timeout=options.timeout))
    return False

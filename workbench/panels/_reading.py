"""Compile, check and time the selected config, and report each result as soon as it is known."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..checking import Checker, CheckReport, Mismatch, run_check
from ..common import Progress, this_arch
from ..declaring import Case, Config, Impl, distinct
from ..disassembly import Assembly, assemble
from ..isolation import Worker
from ..storage import recorded_bench
from ..timing import ROUNDS, Bench, run_bench
from ._choices import Selection

CHOSEN = "chosen"


@dataclass(frozen=True)
class Reading:
    """What is known so far about the config selected in a tuner. `config` includes the incumbent's values.

    `error` is a mismatch or what the launcher raised, in which case nothing is timed.
    """

    case: Case
    config: Config
    is_done: bool = False
    assembly: Assembly | None = None
    no_assembly: str = ""
    report: CheckReport | None = None
    error: str = ""
    bench: Bench | None = None


class _Assembler:
    def __init__(self, impl: Impl) -> None:
        self._impl = impl

    def assemble(self, case: Case, config: Config) -> Assembly:
        autotune = functools.partial(Checker([self._impl]).autotuned_config, self._impl.name, case, config)
        return assemble(self._impl, case, config, this_arch(), autotune)


def error_text(error: Exception) -> str:
    return str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"


def readings(selection: Selection, peers: bool, timeout: float) -> Iterator[Reading]:
    """Yield a reading after each stage. All of the user's code runs in the worker process."""
    impl, case, op = selection.impl, selection.case, selection.impl.op
    reading = Reading(case, impl.defaults | selection.config)
    try:
        with Worker(_Assembler(impl)) as worker:
            found = worker.call("assemble", case, selection.config, timeout=timeout)
        tuned = found.config if op.table_case else {}
        reading = dataclasses.replace(reading, assembly=found, config=impl.defaults | tuned | selection.config)
    except Exception as error:  # the check reports it too, unless it only means that torch's kernels cannot be shown
        reading = dataclasses.replace(reading, no_assembly=error_text(error))
    yield reading

    try:
        # Without a GPU the selected case may be too large to run, so check its smallest size as well.
        cases = distinct([case, *op.checks, *([] if torch.cuda.is_available() else selection.cases[:1])])
        report = run_check([impl], cases, reading.config, Progress(), isolate=True, thorough=False, timeout=timeout)
        yield (reading := dataclasses.replace(reading, report=report))
        reading = dataclasses.replace(reading, bench=_timings(selection, reading.config, peers))
    except Exception as error:
        reading = dataclasses.replace(reading, error=error_text(error))
    yield dataclasses.replace(reading, is_done=True)


def _timings(selection: Selection, config: Config, peers: bool) -> Bench | None:
    impl, op = selection.impl, selection.impl.op
    competitors = [each for each in op if peers and each.is_peer]
    if not torch.cuda.is_available():
        return recorded_bench([impl, *competitors], [selection.case], op.cache, chain=True)
    chosen = [Impl(op, CHOSEN, functools.partial(impl.function, **config))] if selection.config else []
    return run_bench([impl, *chosen, *competitors], [selection.case], op.cache, ROUNDS, True, Progress())

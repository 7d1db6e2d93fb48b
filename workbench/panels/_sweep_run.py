"""The sweep of one version of one implementation, at every size of one case."""

import dataclasses
from collections.abc import Callable

import torch

from ..checking import Checker, small_cases_in
from ..common import Progress
from ..declaring import Case, label, plain
from ..isolation import Worker, yield_gpu_lock
from ..tuning import MAX_CONFIGS, Store, Sweep, SweepFailed, SweepSettings, Trial, run_sweep, space_size
from ..views import config_id
from ._reading import Options, Reading, error_text
from ._watcher import Code


class SweepRun(Progress):
    """`state` is "not started", "running", "stopped", "finished" or "failed". A stopped run keeps its trials."""

    def __init__(self, code: Code, recorded: Sweep | None, on_trial: Callable[[], None]) -> None:
        self.code, self.recorded, self._on_trial = code, recorded, on_trial
        self.state, self.error = "not started", ""
        self.result: Sweep | None = None
        self.cases: list[Case] = []
        self._trials: dict[tuple[str, str], Trial] = {}
        self._rejected_last_time: list[Trial] = []
        self._mismatches: dict[tuple[str, str], Trial] = {}

    @property
    def is_local(self) -> bool:
        """Whether the space is too large to try whole. An engine's always is, at all of its sizes."""
        return space_size(self.code.impl) > MAX_CONFIGS or self.code.impl._tables is not None

    def prepare(self, cases: list[Case]) -> None:
        if self.state != "stopped":
            self._trials = {}
        self._rejected_last_time = self.result.rejected if self.result else self._rejected_last_time
        self.state, self.error, self.result, self.cases = "running", "", None, cases

    def run(self, store: Store, options: Options) -> None:
        """The caller holds the GPU lock, which is given up for a moment after each trial."""
        impl, cases = self.code.impl, self.cases
        try:
            if not torch.cuda.is_available():  # the sweep skips the others, so they must not count
                with Worker(Checker([impl])) as worker:
                    self.cases = small_cases_in(worker, cases)
            search = "local" if self.is_local else "exhaustive"
            settings = SweepSettings([impl], impl.op.cache, timer=options.timer, timeout=options.timeout, search=search)
            self.result, self.state = run_sweep(settings, cases, store, self, fresh=False), "finished"
        except SweepFailed as failure:
            self.result, self.error, self.state = failure.sweep, str(failure).partition("\n")[0].rstrip(":"), "failed"
        except Exception as error:
            self.error, self.state = error_text(error), "failed"

    def note(self, trial: Trial) -> None:
        key = label(trial.case), label(trial.config)
        if trial.status != "not tried" or key not in self._trials:
            self._trials[key] = trial
        self._on_trial()
        if trial.status != "not tried":
            yield_gpu_lock()

    def note_reading(self, reading: Reading) -> None:
        """A sweep gives only its winners the full check, so a reading may find a mismatch that the sweep did not."""
        case, name = plain(reading.case), self.code.impl.name
        key = label(case), config_id(name, reading.config)
        self._mismatches.pop(key, None)
        if reading.is_mismatch:
            reason = f"at {label(case)}: " + reading.error.partition("\n")[0]
            self._mismatches[key] = Trial(
                name, case, plain(reading.config), "rejected", None, "failed its check", reason
            )

    def _live_trials(self) -> list[Trial]:
        return result.trials if (result := self.result) else list(self._trials.values())

    def faults(self, with_readings: bool = True) -> dict[str, Trial]:
        """A rejection for each config that has one on any size, by `config_id`."""
        earlier = [] if self.result else self._rejected_last_time
        readings = self._mismatches.values() if with_readings else []
        trials = [*readings, *(self.recorded.trials if self.recorded else []), *earlier, *self._live_trials()]
        rejected = [trial for trial in trials if trial.status == "rejected" and trial.cause != "unsupported"]
        return {config_id(trial.impl, trial.config): trial for trial in reversed(rejected)}

    def trials(self) -> list[Trial]:
        """What to show: the recorded trials, or else the live ones. A faulty config has no time on any size."""
        faults, shown = self.faults(), {}
        for trial in [*self._live_trials(), *(self.recorded.trials if self.recorded else [])]:
            row = config_id(trial.impl, trial.config)
            if (fault := faults.get(row)) is not None:
                outcome = {"status": "rejected", "us": None, "is_winner": False}
                trial = dataclasses.replace(fault, case=trial.case, **outcome)  # type: ignore[arg-type]
            shown[row, label(trial.case)] = trial
        return list(shown.values())

    def progress(self) -> tuple[int, int, bool]:
        """The trials done, their total, and whether that is exact. The total is 0 until the first size is planned.

        A sweep plans each size only when it gets there, so the others are taken to have as many configs.
        """
        trials = self._live_trials()
        planned = len({label(trial.case) for trial in trials})
        sizes = planned if self.result else max(planned, len(self.cases))
        is_exact = sizes == planned or self.code.impl.where is None
        return sum(t.status != "not tried" for t in trials), round(len(trials) * sizes / max(1, planned)), is_exact

    @property
    def timed(self) -> Sweep | None:
        """The sweep that has ended with times, or else the recorded one."""
        return self.result if self.result and self.result.best else self.recorded

    def exportable(self) -> Sweep | None:
        """The finished sweep, or else the recorded one, unless its table would hold a config now known to be wrong."""
        sweep, faults = None if self.state == "failed" else self.timed, self.faults()
        if sweep is None:
            return None
        exported = sweep.best if self.code.impl._tables else [trial for trial in sweep.trials if trial.in_table]
        return None if any(config_id(trial.impl, trial.config) in faults for trial in exported) else sweep

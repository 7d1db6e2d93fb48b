"""The tuner's sweeps: start and stop them, say how far they are, and export their tables."""

from collections.abc import Callable, Iterator

import torch

from ..declaring import Case, label, plain
from ..isolation import gpu_lock
from ..storage import recorded_trials
from ..tuning import Store, Sweep, Trial
from ..views import Page
from ._choices import Selection
from ._job_queue import JobQueue
from ._reading import Options
from ._sweep_run import SweepRun
from ._watcher import Code


class Sweeper:
    """Keeps a run for each version and case. `runs` has those of the selection, the selected implementation's first.

    `on_trial` is called as results arrive. `on_turn` is called before and after each implementation's sweep.
    """

    def __init__(
        self, store: Store, options: Options, on_trial: Callable[[], None], on_turn: Callable[[], None]
    ) -> None:
        self.store, self._options, self._on_trial, self._on_turn = store, options, on_trial, on_turn
        self._all_runs: dict[tuple[str, str, str], SweepRun] = {}
        self._export_message: tuple[list[Sweep], str] = [], ""
        self.runs: list[SweepRun] = []
        self.running: list[SweepRun] = []
        self.jobs = JobQueue()

    def show(self, selection: Selection, codes: dict[str, Code]) -> None:
        """Switch to the runs of this selection and code, and stop a sweep of code that has been replaced."""
        shared = {name: value for name, value in selection.case.items() if name != selection.size}
        ordered = sorted(codes.values(), key=lambda code: code.impl.name != selection.impl.name)
        self._selection, self.runs = selection, [self._run_of(code, shared) for code in ordered]
        current = {(name, code.fingerprint) for name, code in codes.items()}
        if any((run.code.impl.name, run.code.fingerprint) not in current for run in self.running):
            self.jobs.cancel()
        self._was_edited = any(
            (name, case) == (selection.impl.name, label(shared)) and run.state != "not started"
            for (name, _, case), run in self._all_runs.items()
        )

    def _run_of(self, code: Code, shared: Case) -> SweepRun:
        key = code.impl.name, code.fingerprint, label(shared)
        if key not in self._all_runs:
            is_timed_here = torch.cuda.is_available() or self._options.timer is not None
            recorded = None if is_timed_here or not code.fingerprint else recorded_trials(code.impl, shared)
            self._all_runs[key] = SweepRun(code, recorded, self._on_trial)
        self._all_runs[key].code = code
        return self._all_runs[key]

    def start(self) -> None:
        if not self.running:
            self.running = runs = self.runs
            self._export_message = [], ""
            for run in runs:
                run.prepare(self._selection.cases)
            self.jobs.submit(lambda: self._sweep(runs))

    def _sweep(self, runs: list[SweepRun]) -> None:
        try:
            for run in runs:
                with gpu_lock():  # first, since the code may be edited during the wait
                    self._on_turn()
                    run.run(self.store, self._options)
        finally:
            for run in runs:
                run.state = "stopped" if run.state == "running" else run.state
            self.running = []
            self._on_turn()

    @property
    def state(self) -> str:
        states = [run.state for run in self.runs]
        return next((state for state in ("running", "stopped") if state in states), states[0])

    @property
    def recorded(self) -> Sweep | None:
        """The recording that the map's times come from."""
        return next((run.recorded for run in self.runs if run.recorded), None)

    def trials(self) -> list[Trial]:
        """The trials of every implementation, except one whose recording was timed by another method or GPU."""
        first = self.recorded
        return [
            trial
            for run in self.runs
            if not (first and run.recorded) or _conditions(run.recorded) == _conditions(first)
            for trial in run.trials()
        ]

    def status(self) -> Page:
        state, notes = self.state, [run.error for run in self.runs]
        progress = ""
        if state in ("running", "stopped"):
            progress = self._progress(state)
        elif state != "not started":
            notes += self._gaps()
        elif self._was_edited:
            notes.append("The code has changed since the last one.")
        if self.running and self.running[0] not in self.runs:
            notes.append("A sweep of other settings is running.")
        exported, message = self._export_message
        if list(map(id, exported)) == list(map(id, self.exportable())):
            notes.append(message)
        return Page(f"Sweep {state}{progress}", [" ".join(filter(None, notes))])

    def _progress(self, state: str) -> str:
        """Each implementation has its own count, since its total is unknown until its turn."""
        unfinished = [run for run in self.running or self.runs if run.state == state and run in self.runs]
        if not unfinished:
            return ""
        (tried, total, is_exact), (name, *later) = unfinished[0].progress(), (r.code.impl.name for r in unfinished)
        is_local = unfinished[0].is_local  # it has no total
        text = f": {tried} trials" if is_local else f": {tried} of {'about ' * (not is_exact)}{total} trials"
        text += f" of {name}" * (len(self.runs) > 1) + " in a local search" * is_local
        text += ", confirming the winners" * (state == "running" and tried == total and not is_local)
        return text + f", then {', '.join(later)}" * bool(later) if total else ""

    def _gaps(self) -> Iterator[str]:
        """What a sweep that has ended leaves open."""
        yield from (f"{run.code.impl.name} is not swept yet." for run in self.runs if run.state == "not started")
        run, case = self.runs[0], plain(self._selection.case)
        if run.result and all(trial.case != case for trial in run.result.trials):
            yield "This size is too large for a CPU." if case in run.result.too_large else "It did not cover this size."
        if run.result and run.is_local:
            yield "The space is too large to try whole, so the search was local."
        if run.state == "finished" and run.result and run.result.best and not run.exportable():
            yield "A winner has since failed its check, so there is no table to export."

    def exportable(self) -> list[Sweep]:
        sweeps = [run.exportable() for run in self.runs]
        return [sweep for sweep in sweeps if sweep] if sweeps[0] else []

    def export(self, path: str | None) -> None:
        if sweeps := self.exportable():
            origin = "the recorded sweep's" if sweeps[0] is self.runs[0].recorded else "the"
            try:
                written = [sweep.export(path) for sweep in sweeps]
                self._export_message = sweeps, f"Wrote {origin} table to {written[0]}"
            except (ValueError, OSError) as error:
                self._export_message = sweeps, f"The table was not written: {error}"


def _conditions(sweep: Sweep) -> tuple[str, str | None]:
    return sweep.method, sweep.machine.card

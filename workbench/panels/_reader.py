"""Take readings and profiles of the selected config in the background. A new selection cancels the work on the last."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch

from ..declaring import Impl
from ..isolation import Cancelled, cancellation, gpu_lock
from ..profiling import Profile, run_profile
from ._choices import Selection
from ._job_queue import JobQueue
from ._reading import Options, Reading, readings

# Cancelling costs a worker process, so changes that come in a burst should not each start one.
_SETTLE_SECONDS = 0.15

# Runs a function under the tuner's lock and redraws, unless the selection or its code is out of date by then.
Publish = Callable[[Selection, Callable[[], None]], None]


def _uses_gpu() -> bool:
    return torch.cuda.is_available()


class Reader:
    """`profile` is the result for the selection, or else a message about it, which is empty until one is asked for."""

    def __init__(self, options: Options, publish: Publish) -> None:
        self._options, self._publish = options, publish
        self.jobs, self.profile_jobs = JobQueue(), JobQueue()
        self.reading = Reading({}, {})
        self.profile: Profile | str = ""
        self.is_profiling = self.is_paused = False

    @property
    def is_busy(self) -> bool:
        return self.is_profiling or not (self.reading.is_done or self.reading.is_stopped)

    def read(self, selection: Selection, others: list[Impl]) -> None:
        self._reset(selection, Reading(selection.case, selection.config))
        self.jobs.submit(lambda: self._read(selection, others))

    def fail(self, selection: Selection, error: str) -> None:
        self._reset(selection, Reading(selection.case, selection.config, is_done=True, error=error, no_assembly=error))

    def stop(self) -> None:
        if self.is_paused:  # there is no job left to report the stop
            self.is_paused, self.reading = False, dataclasses.replace(self.reading, is_stopped=True)
        self.jobs.cancel()
        self.profile_jobs.cancel()

    def pause(self) -> None:
        """Give up the GPU and the unfinished reading, so that a config that hangs cannot keep a cell waiting."""
        if _uses_gpu() and not (self.reading.is_done or self.reading.is_stopped):
            self.is_paused = True
            self.jobs.cancel()

    def start_profile(self) -> None:
        selection, config = self._selection, self.reading.config
        self.profile, self.is_profiling = "Profiling, which takes about 15 s…", True

        def job() -> None:
            profile: Profile | str = "The profile was stopped."
            try:
                with gpu_lock():
                    profile = run_profile(selection.impl, selection.case, config)
            except Exception as error:
                profile = str(error)
            finally:
                self._set(selection, profile=profile, is_profiling=False)

        self.profile_jobs.submit(job)

    def _reset(self, selection: Selection, reading: Reading) -> None:
        self.stop()
        self._selection, self.reading, self.profile = selection, reading, ""
        self.is_profiling = self.is_paused = False

    def _read(self, selection: Selection, others: list[Impl]) -> None:
        try:
            if (cancelled := cancellation.get()) and cancelled.wait(_SETTLE_SECONDS):
                raise Cancelled
            with gpu_lock() if _uses_gpu() else contextlib.nullcontext():
                for reading in readings(selection, others, self._options):
                    self._set(selection, reading=reading)
        except Cancelled:
            if not self.is_paused:
                self._set(selection, reading=dataclasses.replace(self.reading, is_stopped=True))

    def _set(self, selection: Selection, **values: object) -> None:
        self._publish(selection, lambda: vars(self).update(values))

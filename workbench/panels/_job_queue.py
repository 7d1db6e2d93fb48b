"""Run jobs in a background thread, one at a time."""

import contextlib
import contextvars
import threading
from collections.abc import Callable

import torch

from ..isolation import Cancelled, Settings, cancellation


class JobQueue:
    """Of the jobs that arrive while one runs, only the last is run. A job must report its own errors."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next: Callable[[], None] | None = None
        self._cancel = threading.Event()
        self.is_busy = False

    def submit(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._next = job
            if self._cancel.is_set():
                self._cancel = threading.Event()
            if not self.is_busy:
                self.is_busy = True
                arguments = (self._work, Settings.current().gpu)
                threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def cancel(self) -> None:
        """Cancel the jobs. One that has not started still runs until its first wait, so that it can report the stop."""
        self._cancel.set()

    def wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.is_busy, timeout)

    def _work(self, gpu: int) -> None:
        if gpu:  # a new thread starts on GPU 0
            torch.cuda.set_device(gpu)
        while job := self._take():
            with contextlib.suppress(Cancelled):
                job()

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            job, self._next = self._next, None
            self.is_busy = job is not None
            cancellation.set(self._cancel)
            self._changed.notify_all()
            return job

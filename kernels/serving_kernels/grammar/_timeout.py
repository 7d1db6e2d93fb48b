"""Run a compile under a time limit. xgrammar cannot be interrupted, so it runs in a process that can be killed."""

import contextlib
import gc
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn


def run(name: str, work: Callable[[], str], seconds: float) -> str:
    """Return the result of `work`, or raise what it raised.

    The process is forked, since a new interpreter would spend seconds on importing xgrammar. `multiprocessing` is
    not used for that, because it refuses to start a process from a daemon, and engines often run in one.
    """
    receiver, sender = Pipe(duplex=False)
    with receiver:
        with sender:
            if (child := os.fork()) == 0:
                _serve(work, sender, seconds)
        try:
            if not receiver.poll(seconds):
                raise TimeoutError(f"{name} did not compile within the compile_timeout of {seconds:g} seconds")
            result = receiver.recv()
        except (EOFError, ConnectionError):
            raise ValueError(
                f"{name} does not compile: the compiler's process died, perhaps for lack of memory"
            ) from None
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # if SIGCHLD is ignored, it may be gone
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if isinstance(result, Exception):
        raise result
    return result


def _serve(work: Callable[[], str], sender: Connection, seconds: float) -> NoReturn:
    try:
        gc.disable()  # the parent's garbage may hold CUDA tensors, which a forked process must not free
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 2 * seconds + 10)  # ends this process even if its parent was killed
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)
    finally:
        os._exit(0)

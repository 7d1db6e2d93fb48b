"""Describe why a config was rejected, as fields of its record."""

import re

from ..checking import LAYOUT_ADVICE, OTHER_LAYOUTS, Mismatch
from ..common import is_out_of_memory
from ..isolation import WorkerKilled, WorkerLost
from ._store import Record

_COMPILE_ERRORS = ("CompileError", "CompilationError", "CompileTimeAssertionFailure", "OutOfResources", "PTXASError")
_COMPILER_FRAME = re.compile(r'File "[^"]*/triton/(compiler/\w+|backends/\w+/compiler)\.py"')


def rejection(error: Exception, timeout: float) -> Record:
    """A rerun retries a `transient` error, which may be the machine's fault, and a hang if given a longer timeout."""
    extra: Record = {}
    if isinstance(error, WorkerKilled):
        cause, reason, extra = "killed", f"{error.detail} each time, perhaps for lack of memory", {"transient": True}
    elif isinstance(error, WorkerLost):
        cause, reason = error.cause, error.detail
        extra = {"timeout": timeout} if cause == "hang" else {}
    elif isinstance(error, Mismatch):
        cause = "out of bounds" if error.out_of_bounds else "wrong"
        reason = "; ".join(filter(None, [error.problem, error.pattern, error.variant]))
        reason += f". {LAYOUT_ADVICE}" if error.variant in OTHER_LAYOUTS else ""
    else:
        kind, lines = type(error).__name__, [line for line in str(error).splitlines() if line.strip()]
        # An error that could not be pickled arrives as a RuntimeError that starts with its name.
        is_compile_error = kind in _COMPILE_ERRORS or str(error).startswith(_COMPILE_ERRORS) or _is_from_compiler(error)
        cause = "compile error" if is_compile_error else "error"
        reason = f"{kind}: " + "\n".join(lines[-12:])
        extra = {"transient": not is_compile_error}
    return {"status": "rejected", "cause": cause, "reason": reason, **extra}


def _is_from_compiler(error: Exception) -> bool:
    """Triton raises plain errors too, for an option such as num_warps=3 and when one of its passes fails."""
    if isinstance(error, OSError) or is_out_of_memory(error):
        return False
    return any(_COMPILER_FRAME.search(note) for note in getattr(error, "__notes__", ()))

"""Write a GPU kernel in a cell, check it against a reference, time it beside its peers and tune it."""

from ._cases import grid
from ._op import Impl, Op, Unsupported, op
from ._saving import load
from ._verbs import audit, bench, check, sweep
from .checking import CheckReport, Mismatch, assert_close
from .ops import Builtins as _Builtins
from .timing import Bench, count_launches
from .tuning import Audit, Sweep, SweepFailed
from .views import show_source

# Takes the place of the subpackage's name, so that it reads wb.ops["sum_reduce"].
ops = _Builtins()

__all__ = [
    "Audit",
    "Bench",
    "CheckReport",
    "Impl",
    "Mismatch",
    "Op",
    "Sweep",
    "SweepFailed",
    "Unsupported",
    "assert_close",
    "audit",
    "bench",
    "check",
    "count_launches",
    "grid",
    "load",
    "op",
    "ops",
    "show_source",
    "sweep",
]

"""Write a GPU kernel in a cell, check it against a reference, time it beside its peers and tune it."""

from types import MappingProxyType as _ReadOnly

from ._cases import grid
from ._model_config import read_model
from ._op import Impl, Op, Unsupported, op
from ._saving import load
from ._verbs import audit, bench, check, sweep
from .checking import CheckReport, Mismatch, assert_close
from .ops import Builtins as _Builtins
from .ops._models import PRESETS as _PRESETS
from .timing import Bench, count_launches
from .tuning import Audit, Sweep, SweepFailed
from .views import show_source

# Takes the place of the subpackage's name, so that it reads wb.ops["sum_reduce"].
ops = _Builtins()
models = _ReadOnly(_PRESETS)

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
    "models",
    "op",
    "ops",
    "read_model",
    "show_source",
    "sweep",
]

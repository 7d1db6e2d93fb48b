"""Write a GPU kernel in a cell, check it against a reference, time it beside its peers and tune it."""

from types import MappingProxyType as _ReadOnly

from ._cases import grid
from ._magics import load_ipython_extension
from ._magics import register_in_running_shell as _register_magics
from ._model_config import read_model
from ._op import Impl, Op, Unsupported, op
from ._saving import load
from ._verbs import audit, bench, check, sweep, tuner
from .assembling import Assembly, assembly
from .checking import CheckReport, Mismatch, assert_close
from .ops import Builtins as _Builtins
from .ops._models import PRESETS as _PRESETS
from .replaying import GenerationComparison, GraphComparison, compare_generations, compare_graphs
from .stepping import Trace, trace
from .timing import Bench, count_launches
from .tuning import Audit, Sweep, SweepFailed
from .views import show_source

# Takes the place of the subpackage's name, so that it reads wb.ops["sum_reduce"].
ops = _Builtins()
models = _ReadOnly(_PRESETS)
_register_magics()

__all__ = [
    "Assembly",
    "Audit",
    "Bench",
    "CheckReport",
    "GenerationComparison",
    "GraphComparison",
    "Impl",
    "Mismatch",
    "Op",
    "Sweep",
    "SweepFailed",
    "Trace",
    "Unsupported",
    "assembly",
    "assert_close",
    "audit",
    "bench",
    "check",
    "compare_generations",
    "compare_graphs",
    "count_launches",
    "grid",
    "load",
    "load_ipython_extension",
    "models",
    "op",
    "ops",
    "read_model",
    "show_source",
    "sweep",
    "trace",
    "tuner",
]

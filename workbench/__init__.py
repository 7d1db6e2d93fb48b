"""Write a GPU kernel in a cell, check it against a reference, time it beside its peers and tune it."""

from types import MappingProxyType as _ReadOnly

from .builtin_ops import BuiltinOps as _BuiltinOps
from .checking import CheckReport, Mismatch, assert_close
from .commands import (
    adopt,
    assembly,
    audit,
    bench,
    check,
    compare_generations,
    compare_graphs,
    compare_revisions,
    profile,
    sweep,
    trace,
)
from .declaring import Impl, Op, Unsupported, grid, op
from .disassembly import Assembly
from .engines import MoeTuning, engine_moe, tune_moe
from .graph_bench import GenerationComparison, GraphComparison
from .model_shapes import PRESETS as _PRESETS
from .model_shapes import read_model
from .notebook import load_ipython_extension
from .notebook import register_in_running_shell as _register_magics
from .panels import tuner
from .profiling import Profile
from .recorded_calls import Calls, record_calls
from .stepping import Trace
from .storage import load
from .timing import Bench, Comparison, count_launches
from .tuning import Audit, Sweep, SweepFailed
from .views import show_source

ops = _BuiltinOps()
"""The built-in ops by name. It also finds an op that `workbench new` wrote in the current folder."""
models = _ReadOnly(_PRESETS)
"""The shapes of well-known mixture-of-experts models by name, for the `model` argument of the commands."""
_register_magics()

__all__ = [
    "Assembly",
    "Audit",
    "Bench",
    "Calls",
    "CheckReport",
    "Comparison",
    "GenerationComparison",
    "GraphComparison",
    "Impl",
    "Mismatch",
    "MoeTuning",
    "Op",
    "Profile",
    "Sweep",
    "SweepFailed",
    "Trace",
    "Unsupported",
    "adopt",
    "assembly",
    "assert_close",
    "audit",
    "bench",
    "check",
    "compare_generations",
    "compare_graphs",
    "compare_revisions",
    "count_launches",
    "engine_moe",
    "grid",
    "load",
    "load_ipython_extension",
    "models",
    "op",
    "ops",
    "profile",
    "read_model",
    "record_calls",
    "show_source",
    "sweep",
    "trace",
    "tune_moe",
    "tuner",
]

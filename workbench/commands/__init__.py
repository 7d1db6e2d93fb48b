"""The functions that a notebook calls. Each resolves its arguments, calls a lower layer and shows progress."""

from ._adopt import adopt
from ._assembly import assembly
from ._bench import bench
from ._check import check
from ._compare import compare_generations, compare_graphs
from ._profile import profile
from ._revisions import compare_revisions
from ._sweep import audit, chosen_store, impls_to_tune, require_seconds, sweep
from ._tensors import Tensors, as_calls, with_tensors
from ._trace import trace

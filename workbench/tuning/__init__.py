"""Search a launcher's configs for the fastest right one, and keep the tables that ship them."""

from ._audit import Audit, run_audit
from ._executors import import_ray
from ._result import Sweep, SweepFailed, Trial
from ._space import refuse_if_huge
from ._store import Store
from ._sweep import default_store, make_plan, run_sweep
from ._sweep_timer import CustomTimer

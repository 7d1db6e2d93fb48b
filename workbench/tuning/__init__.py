"""Search a launcher's configs for the fastest correct one, and write and audit the tuned tables."""

from ._audit import Audit, run_audit
from ._ray import import_ray
from ._result import Sweep, SweepFailed, Trial
from ._searcher import SweepSettings
from ._space import MAX_CONFIGS, check_space_size, space_size
from ._store import Store, is_store_line
from ._sweep import default_store, run_sweep
from ._sweep_timer import CustomTimer

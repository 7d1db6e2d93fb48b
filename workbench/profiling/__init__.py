"""Read a kernel's hardware counters with Nsight Compute, and say what bounds it."""

from ._counters import STALLS, UNITS, Counters, LineCounters
from ._ncu import HOW_TO_INSTALL, default_cache, require_profiler, run_profile
from ._result import Profile, sentence_on

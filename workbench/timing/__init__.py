"""Time kernels that take a few microseconds, and compare them with confidence intervals."""

from ._bench import ROUNDS, Timer, bytes_moved, run_bench, with_case_replaced
from ._comparison import Change, Comparison
from ._floors import Floors
from ._graph_timer import GraphTimer
from ._launches import count_launches
from ._result import Bench, Candidate, Timing, method_name
from ._revisions import compare_launchers

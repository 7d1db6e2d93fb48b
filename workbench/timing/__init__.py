"""Time kernels of a few microseconds, and say how sure the comparison is."""

from ._launches import count_launches
from ._result import Bench

__all__ = ["Bench", "count_launches"]

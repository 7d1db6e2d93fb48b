"""Run one program of a Triton kernel in the interpreter, and keep what each line did."""

from ._result import Trace
from ._trace import trace

__all__ = ["Trace", "trace"]

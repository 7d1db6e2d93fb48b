"""Run one program of a Triton kernel in the interpreter, and record what each statement did."""

from ._launches import trace_call
from ._result import Access, Layout, Pointers, Step, Trace

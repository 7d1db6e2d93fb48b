"""Run one program of a Triton kernel in the interpreter, and keep what each line did."""

from ._launches import trace_call
from ._result import Access, Layout, Pointers, Step, Trace

"""Recognise out-of-memory errors, which say nothing about whether a kernel is right."""

import re

import torch

# The driver, NVRTC, cuBLAS, Triton and torch's host allocator raise a plain RuntimeError.
_PHRASES = re.compile(
    r"MemoryError|out.of.memory|(can't|cannot) allocate memory|MemoryAllocation|ALLOC_FAILED|bad_alloc", re.I
)


def says_out_of_memory(text: str) -> bool:
    """Recognise the error by its text, which may be all that arrives from another process."""
    return _PHRASES.search(text) is not None


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` or one of its causes is an out-of-memory error. A failed graph capture wraps it, for example."""
    if error is None:
        return False
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    says_so = isinstance(error, RuntimeError) and says_out_of_memory(str(error))
    return says_so or is_out_of_memory(error.__cause__)

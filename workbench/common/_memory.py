"""Tell a full machine from a fault of the code that ran on it."""

import torch

# The driver, Triton and torch's host allocator raise a plain RuntimeError.
_PHRASES = ("out of memory", "can't allocate memory")


def says_out_of_memory(text: str) -> bool:
    """For an error of which only the words are left, as one from another process."""
    return "MemoryError" in text or any(phrase in text for phrase in _PHRASES)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where it is the cause of `error`, as when it ends a graph's capture."""
    if error is None:
        return False
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    says_so = isinstance(error, RuntimeError) and says_out_of_memory(str(error))
    return says_so or is_out_of_memory(error.__cause__)

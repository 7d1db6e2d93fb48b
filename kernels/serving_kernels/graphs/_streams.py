"""Streams that no other code can be given.

`torch.cuda.Stream()` hands out the same 32 streams in turn. Work that another thread queued on a stream while we were
capturing it would end up in our graph, and graphs captured on one stream share a cuBLAS workspace.
"""

import collections
import weakref

import torch

# A stream is reused and never destroyed, since torch's allocator and cuBLAS go on referring to it.
_unused: dict[int, collections.deque[torch.cuda.Stream]] = collections.defaultdict(collections.deque)


def private_stream(device: int, owner: object | None = None) -> torch.cuda.Stream:
    """A stream for the caller alone, for as long as `owner` lives, or else for good."""
    try:
        stream = _unused[device].popleft()
    except IndexError:
        stream = _create(device)
    if owner is not None:
        weakref.finalize(owner, _unused[device].append, stream)
    return stream


def _create(device: int) -> torch.cuda.Stream:
    from cuda.bindings import driver

    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # makes the GPU's context current in this thread
        status, handle = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuStreamCreate failed: {status.name}")
    return torch.cuda.ExternalStream(int(handle), device)

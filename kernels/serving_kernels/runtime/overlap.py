"""Whether an output shares memory with one of its inputs."""

import torch

from serving_kernels.runtime.torch_private import FakeTensor

from .sizes import byte_span, span


class Overlap(ValueError):
    """A kernel could overwrite what it has yet to read."""


def byte_range(tensor: torch.Tensor) -> range:
    """From its first element to its last. A tensor that has no memory has an empty one."""
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        return range(0)
    return range(start := tensor.data_ptr(), start + byte_span(tensor))


def meet(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def overlap(source: torch.Tensor, out: torch.Tensor) -> bool:
    """In bytes, since the two may differ in dtype. Rows that take turns in one buffer do not overlap."""
    if not meet(byte_range(source), byte_range(out)):
        return False
    (source_step, source_row), (out_step, out_row) = _row_bytes(source), _row_bytes(out)
    offset = out.data_ptr() - source.data_ptr()
    return not (out_step == source_step > 0 and source_row <= offset % source_step <= source_step - out_row)


def _row_bytes(tensor: torch.Tensor) -> tuple[int, int]:
    """From one row's start to the next, and from a row's start to its end."""
    shape, strides = tensor.shape, tensor.stride()
    return strides[0] * tensor.itemsize, span(shape[1:], strides[1:]) * tensor.itemsize

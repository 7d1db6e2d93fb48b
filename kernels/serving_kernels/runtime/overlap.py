"""Whether an output shares memory with one of its inputs."""

import torch

from .sizes import byte_span, span
from .torch_private import FakeTensor


class Overlap(ValueError):
    """An output overlaps an input, so a kernel could overwrite data before reading it."""


def byte_range(tensor: torch.Tensor) -> range:
    """The addresses from the tensor's first byte to its last. The range is empty for a meta or fake tensor."""
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        return range(0)
    return range(start := tensor.data_ptr(), start + byte_span(tensor))


def intersects(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def overlap(source: torch.Tensor, out: torch.Tensor) -> bool:
    """Compares byte addresses, since the dtypes may differ. Rows that are interleaved in one buffer do not overlap."""
    if not intersects(byte_range(source), byte_range(out)):
        return False
    (source_stride, source_row), (out_stride, out_row) = _row_bytes(source), _row_bytes(out)
    offset = out.data_ptr() - source.data_ptr()
    return not (out_stride == source_stride > 0 and source_row <= offset % source_stride <= source_stride - out_row)


def _row_bytes(tensor: torch.Tensor) -> tuple[int, int]:
    """The row stride and the extent of one row, both in bytes."""
    shape, strides = tensor.shape, tensor.stride()
    return strides[0] * tensor.itemsize, span(shape[1:], strides[1:]) * tensor.itemsize

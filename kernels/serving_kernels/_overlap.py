"""Whether an output shares memory with one of its inputs."""

import torch
from torch._subclasses.fake_tensor import FakeTensor


class Overlap(ValueError):
    """A kernel could overwrite what it has yet to read."""


def overlap(source: torch.Tensor, out: torch.Tensor) -> bool:
    """In bytes, since the two may differ in dtype. Rows that take turns in one buffer do not overlap."""
    if source.is_meta or isinstance(source, FakeTensor) or not source.numel() or not out.numel():
        return False
    (source_step, source_row), (out_step, out_row) = _row_bytes(source), _row_bytes(out)
    offset = out.data_ptr() - source.data_ptr()
    if not -((out.shape[0] - 1) * out_step + out_row) < offset < (source.shape[0] - 1) * source_step + source_row:
        return False
    return not (out_step == source_step > 0 and source_row <= offset % source_step <= source_step - out_row)


def _row_bytes(tensor: torch.Tensor) -> tuple[int, int]:
    """From one row's start to the next, and from a row's start to its end."""
    shape, strides = tensor.shape, tensor.stride()
    span = shape[-1] + (shape[1] - 1) * strides[1] if len(shape) == 3 else shape[-1]
    return strides[0] * tensor.itemsize, span * tensor.itemsize

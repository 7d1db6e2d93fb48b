"""A batch's token bitmask, and its upload from the host to the device."""

import collections
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..runtime.sizes import cdiv


class Buffer:
    """Row indices and the bitmask in one tensor, so that one copy moves both."""

    def __init__(self, rows: int, words: int, device: torch.device | str, pinned: bool = False) -> None:
        self._words, self._start = words, cdiv(rows, 32) * 32  # the bitmask starts on a 128-byte boundary
        with torch.inference_mode(False):  # or it could not be written outside that mode
            size = self._start + rows * words
            self._data = torch.empty(size, dtype=torch.int32, device=device, pin_memory=pinned).fill_(-1)
            self.indices, self.bitmask = self._data[:rows], self._data[self._start :].view(rows, words)
        self.rows: list[int] = []  # ascending; every other row is all ones and has the index -1

    def set_rows(self, rows: list[int]) -> None:
        """Mark `rows` of a host buffer as constrained, and reset the rows that no longer are. The caller fills them."""
        if rows != self.rows:
            indices, freed = self.indices.numpy(), list(set(self.rows).difference(rows))
            self.bitmask.numpy()[freed] = indices[freed] = -1
            indices[rows] = self.rows = rows

    def copy_from(self, source: "Buffer") -> None:
        if last_rows := self.rows[-1:] + source.rows[-1:]:
            end = self._start + (max(last_rows) + 1) * self._words
            self._data[:end].copy_(source._data[:end], non_blocking=True)
            self.rows = source.rows


class CpuMask:
    def __init__(self, rows: int, words: int) -> None:
        self.buffer = Buffer(rows, words, "cpu")

    @contextmanager
    def writing(self) -> Iterator[Buffer]:
        yield self.buffer


class GpuMask:
    """The host writes to a pinned staging buffer that no queued copy still needs, so it can run ahead of the GPU."""

    def __init__(self, rows: int, words: int, device: torch.device, max_pending: int) -> None:
        self.buffer = Buffer(rows, words, device)
        self._stream = torch.cuda.current_stream(device)
        self._idle = [(Buffer(rows, words, "cpu", True), torch.cuda.Event()) for _ in range(max_pending)]
        self._pending: collections.deque[tuple[Buffer, torch.cuda.Event]] = collections.deque()

    @contextmanager
    def writing(self) -> Iterator[Buffer]:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot capture the filling of a mask: capture sk.apply_bitmask on the batch's "
                "bitmask and indices, and call fill() before each replay"
            )
        if not self._idle:
            self._pending[0][1].synchronize()
        while self._pending and self._pending[0][1].query():
            self._idle.append(self._pending.popleft())
        staging, copied = self._idle[-1]  # the most recently used is the likeliest to be in the CPU's cache
        yield staging
        self._follow_current_stream()
        self.buffer.copy_from(staging)
        copied.record(self._stream)
        self._pending.append(self._idle.pop())

    def _follow_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self._stream.device)
        if stream != self._stream:
            stream.wait_stream(self._stream)  # kernels on the old stream may still need the previous mask
            self.buffer.bitmask.record_stream(stream)
            self._stream = stream

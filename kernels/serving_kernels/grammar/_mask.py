"""A batch's mask, and its way from the host to the device."""

import collections
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..runtime.sizes import cdiv


class Buffer:
    """Row indices and the bitmask in one tensor, so that one copy moves both."""

    def __init__(self, data: torch.Tensor, rows: int, words: int) -> None:
        self._data, self._words = data, words
        self._start = len(data) - rows * words
        self.indices, self.bitmask = data[:rows], data[self._start :].view(rows, words)
        self.rows: list[int] = []  # ascending; every other row is all ones and has the index -1

    @classmethod
    def allocate(cls, rows: int, words: int, device: torch.device | str, pinned: bool = False) -> "Buffer":
        size = cdiv(rows, 32) * 32 + rows * words  # the bitmask starts on a 128-byte boundary
        with torch.inference_mode(False):  # or it could not be written outside that mode
            return cls(torch.empty(size, dtype=torch.int32, device=device, pin_memory=pinned).fill_(-1), rows, words)

    def constrain(self, rows: list[int]) -> None:
        """On the host: list `rows`, which the caller then fills, and clear whatever other rows were listed."""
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
        self.buffer = Buffer.allocate(rows, words, "cpu")

    @contextmanager
    def writing(self) -> Iterator[Buffer]:
        yield self.buffer


class GpuMask:
    """The host writes to a pinned buffer that no queued copy has yet to read, so it can run ahead of the GPU."""

    def __init__(self, rows: int, words: int, device: torch.device, max_pending: int) -> None:
        self.buffer = Buffer.allocate(rows, words, device)
        self._stream = torch.cuda.current_stream(device)
        self._idle = [(Buffer.allocate(rows, words, "cpu", True), torch.cuda.Event()) for _ in range(max_pending)]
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
            stream.wait_stream(self._stream)  # whose kernels may have yet to read the last mask
            self.buffer.bitmask.record_stream(stream)
            self._stream = stream

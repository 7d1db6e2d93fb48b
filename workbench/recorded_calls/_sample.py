"""One recorded call: its arguments, and copies of the memory that its tensors cover."""

import collections
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from serving_kernels.tooling import span

from ..common import map_distinct, meta_tensor, tensors_in
from ._values import described, leaves, properties, strides

# A copy starts at the same distance from a multiple of this many bytes as the original did.
_ALIGNMENT = 256


@dataclass(frozen=True)
class Region:
    """The bytes that one or more overlapping tensors of a call cover.

    `digest` is the SHA-256 of those bytes, and `padding` the number to put before them to keep their alignment.
    `on_host` says that they were in CPU memory, in a call that also had tensors on a GPU.
    """

    paths: tuple[str, ...]
    padding: int
    digest: str
    on_host: bool


@dataclass(frozen=True, eq=False)
class Sample:
    """`arguments` has meta tensors, whose offsets count from the start of their region's padding."""

    arguments: dict[str, Any]
    regions: tuple[Region, ...]
    data: dict[str, np.ndarray]

    def on(self, device: torch.device) -> dict[str, Any]:
        """The arguments with fresh copies of their tensors, which overlap as the originals did."""
        storages: dict[str, torch.UntypedStorage] = {}
        for region in self.regions:
            data, is_moved = torch.from_numpy(self.data[region.digest]), device.type == "meta" or not region.on_host
            memory = torch.zeros(region.padding + len(data), dtype=torch.uint8, device=device if is_moved else "cpu")
            memory[region.padding :] = data
            storages |= dict.fromkeys(region.paths, memory.untyped_storage())

        def filled(path: str, like: torch.Tensor) -> torch.Tensor:
            empty = torch.empty(0, dtype=like.dtype, device=storages[path].device)
            return empty.set_(storages[path], like.storage_offset(), like.shape, like.stride())

        return map_distinct(filled, self.arguments)

    def joined(self, other: "Sample") -> "Sample":
        return Sample(self.arguments | other.arguments, self.regions + other.regions, self.data | other.data)

    @functools.cached_property
    def content(self) -> str:
        """Text that differs between two samples if any value or layout does."""
        offsets = [tensor.storage_offset() for tensor in tensors_in(self.arguments).values()]
        return repr((properties(self.arguments), strides(self.arguments), offsets, self.regions))


def nbytes(samples: Iterable[Sample]) -> int:
    return sum({digest: len(data) for sample in samples for digest, data in sample.data.items()}.values())


class Pool:
    """Holds each distinct block of bytes once, for as long as a sample uses it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: dict[str, np.ndarray] = {}
        self._users = collections.Counter[str]()

    def add(self, sample: Sample) -> None:
        for digest, data in sample.data.items():
            self.nbytes += 0 if digest in self._blocks else len(data)
            sample.data[digest] = self._blocks.setdefault(digest, data)
            self._users[digest] += 1

    def remove(self, sample: Sample) -> None:
        for digest in sample.data:
            self._users[digest] -= 1
            if not self._users[digest]:
                self.nbytes -= len(self._blocks.pop(digest))
                del self._users[digest]


def digest_of(data: np.ndarray) -> str:
    return hashlib.sha256(data.data).hexdigest()


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize


@dataclass
class _Range:
    storage: torch.UntypedStorage
    start: int
    end: int
    paths: list[str]


class LiveCall:
    """A call whose tensors are still the caller's. Describing it reads no tensor's values."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self._tensors = arguments, tensors_in(arguments)
        self._ranges: list[_Range] = []

        def place(tensor: torch.Tensor) -> tuple[str, int]:
            return str(tensor.device), tensor.untyped_storage().data_ptr()

        previous = None
        for path, tensor in sorted(self._tensors.items(), key=lambda item: (place(item[1]), byte_range(item[1]))):
            start, end = byte_range(tensor)
            if place(tensor) != previous or start >= self._ranges[-1].end:
                self._ranges.append(_Range(tensor.untyped_storage(), start, end, []))
            self._ranges[-1].end, previous = max(end, self._ranges[-1].end), place(tensor)
            self._ranges[-1].paths.append(path)
        self._ranges.sort(key=lambda each: each.paths)  # addresses differ from run to run

    @property
    def nbytes(self) -> int:
        return sum(each.end - each.start for each in self._ranges)

    def signature(self) -> str:
        """The shapes, strides, dtypes, aliasing and other arguments, and whether each tensor is 16-byte aligned."""
        starts = {path: byte_range(tensor)[0] for path, tensor in self._tensors.items()}
        aliasing = [[(p, starts[p] - each.start, starts[p] % 16 == 0) for p in each.paths] for each in self._ranges]
        scalars = sorted((path, repr(leaf)) for path, leaf in leaves(self.arguments) if path not in starts)
        tensors = sorted((path, described(tensor)) for path, tensor in self._tensors.items())
        return repr((tensors, scalars, aliasing))

    def outline(self) -> dict[str, Any]:
        """The arguments with meta tensors."""
        origins = {path: each.start - each.start % _ALIGNMENT for each in self._ranges for path in each.paths}

        def on_meta(path: str, tensor: torch.Tensor) -> torch.Tensor:
            offset = (byte_range(tensor)[0] - origins[path]) // tensor.itemsize
            return meta_tensor(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

        return map_distinct(on_meta, self.arguments)

    def copied(self) -> Sample:
        """Copy the values to CPU memory. This waits for the GPU's current stream."""
        has_gpu = any(not tensor.is_cpu for tensor in self._tensors.values())
        regions, data = [], {}
        for each in self._ranges:
            empty = torch.empty(0, dtype=torch.uint8, device=each.storage.device)
            values = empty.set_(each.storage)[each.start : each.end].to("cpu", copy=True).numpy()
            data[digest := digest_of(values)] = values
            regions.append(Region(tuple(each.paths), each.start % _ALIGNMENT, digest, has_gpu and empty.is_cpu))
        return Sample(self.outline(), tuple(regions), data)

"""Measure the floor: the least time that any kernel could take on this GPU. It is timed as the kernels are."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from serving_kernels.tooling import launch_options

from ..common import interleaved
from ._graph_timer import GraphTimer


@dataclass(frozen=True)
class Floors:
    """A GPU's limits: the time of an empty kernel, and the bandwidth of memory reads, memory writes and L2 reads.

    `chain_launch_us` is what an empty kernel adds to a chain. `tflops` has the peak of each kind of arithmetic that the
    benchmark needed: "8-bit", "16-bit", "tf32", "fp32" or "fp64".
    """

    launch_us: float
    read_gbps: float
    write_gbps: float
    cached_gbps: float
    chain_launch_us: float | None = None
    l2_bytes: int | None = None
    tflops: dict[str, float] = field(default_factory=dict, hash=False)

    def gbps(self, cache: str) -> float:
        """The highest of the bandwidths, in GB/s. That of L2 counts only if `cache` is "warm"."""
        return max(self.read_gbps, self.write_gbps, self.cached_gbps if cache == "warm" else 0)

    def us(self, nbytes: float, cache: str) -> float:
        """The floor in microseconds for a kernel that moves `nbytes`."""
        return max(self.launch_us, nbytes / self.gbps(cache) / 1000)

    def _chain_us(self, nbytes: float, is_cached: bool) -> float:
        """The same in a chain. `is_cached` says that the data is in L2, as far as it fits."""
        from_memory = nbytes - (self.l2_bytes or 0) * is_cached
        return max(self.chain_launch_us or 0, nbytes / self.gbps("warm") / 1000, from_memory / self.gbps("cold") / 1000)


@functools.cache
def measure_floors() -> Floors:
    from . import _floor_kernels as kernels

    launch_us = _fastest(kernels.nothing, 4096, "warm", [1024])

    def gbps(kernel: Any, nbytes: int, cache: str) -> int:
        return round(nbytes / (_fastest(kernel, nbytes, cache) - launch_us) / 1000)

    # How much of L2 one kernel can keep using differs between GPUs.
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    l2_sizes = [l2_bytes * n // 8 // 2**16 * 2**16 for n in (3, 4, 5)]
    return Floors(
        launch_us=round(launch_us, 3),
        read_gbps=gbps(kernels.read, 2**30, "cold"),
        write_gbps=gbps(kernels.write, 2**30, "cold"),
        cached_gbps=max(gbps(kernels.read, nbytes, "warm") for nbytes in l2_sizes),
        chain_launch_us=round(_fastest(kernels.nothing, 4096, "warm", [1024], chain=True), 3),
        l2_bytes=l2_bytes,
    )


def _fastest(
    kernel: Any, nbytes: int, cache: str, blocks: Sequence[int] = (1024, 4096, 8192), chain: bool = False
) -> float:
    def launch(x: torch.Tensor, block: int, dependent: bool) -> None:
        kernel[(x.numel() // block,)](x, block, **launch_options(dependent, x.device))

    graph_timer = GraphTimer(lambda _: {"x": torch.rand(nbytes // 4, dtype=torch.float32, device="cuda")}, cache)
    sampler = graph_timer.chain_sampler if chain else graph_timer.sampler
    # Behind a kernel that does not yield early, dependent launch can cost more than it saves.
    choices = itertools.product(blocks, (True, False) if chain else (True,))
    samplers = [sampler(functools.partial(launch, block=block, dependent=dependent)) for block, dependent in choices]
    return min(map(statistics.median, interleaved(samplers, rounds=7)))

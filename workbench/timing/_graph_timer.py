"""Time one case inside CUDA graphs, with its inputs in or out of the L2 cache."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from serving_kernels.tooling import copy_each

from ..common import Sampler, capture, keep_gpu_busy, tensors_in
from ..declaring import Inputs

_MIN_CALLS, _MAX_CALLS = 4, 100
# Far more than L2 holds, so that the writes still in L2 when the timing ends are a small fraction.
_FOOTPRINT = 2 * 2**30
# Graphs whose calls return more than this share one memory pool, or dozens of them would not fit.
_MAX_PRIVATE_BYTES = 2**28
# Microseconds. Half of this dwarfs the cost of starting a replay, and more calls would only take longer to measure.
_LONG_REPLAY = 5000
# Microseconds. A time in a chain is a difference, which noise can take to zero or below.
RESOLUTION = 0.05


class GraphTimer:
    """Times launchers on one case by replaying a CUDA graph of many calls.

    With a cold cache, each call in the graph has its own buffers, and L2 is flushed before each replay. With a warm
    one, all calls share one set. `updated` names the inputs that any of the launchers changes, which are restored
    before each replay. `producer` is what `chain_sampler` runs before each call.
    """

    def __init__(
        self,
        make_inputs: Callable[[int], Inputs],
        cache: str,
        updated: Sequence[str] = (),
        returned_bytes: int = 0,
        producer: Callable[..., Any] | None = None,
    ) -> None:
        first = make_inputs(0)
        size = max(1, returned_bytes + sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(first).values()))
        room = torch.cuda.mem_get_info()[0] // (4 * size)
        self.calls = max(1, min(_MAX_CALLS, max(_MIN_CALLS, _FOOTPRINT // size), room))
        self._cold = cache == "cold"
        self.sets = [first, *(map(make_inputs, range(1, self.calls)) if self._cold else ())]
        self._updated = [tensors_in(inputs)[name] for inputs in self.sets for name in updated]
        self._originals = [tensor.clone() for tensor in self._updated]
        l2_bytes = torch.cuda.get_device_properties().L2_cache_size
        self._flush_buffer = torch.ones(l2_bytes, dtype=torch.float32, device="cuda") if self._cold else None
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._shares_pool = returned_bytes * len(self.sets) > _MAX_PRIVATE_BYTES
        self._pool_owner: torch.cuda.CUDAGraph | None = None
        self._producer, self._unrelated = producer, torch.zeros(1024, device="cuda")
        self._empty_chains: dict[int, Sampler] = {}

    def _capture(self, launch: Callable[..., Any], calls: int) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph, results = capture(
            lambda: self._run_all(launch, calls), pool=self._pool_owner and self._pool_owner.pool()
        )
        if not self._shares_pool:
            return graph, results
        self._pool_owner = self._pool_owner or graph
        return graph, None

    def _run_all(self, launch: Callable[..., Any], calls: int) -> list[Any]:
        results = []
        for call in range(calls):
            if self._cold:
                results.append(launch(**self.sets[call]))  # kept, or the allocator would reuse their memory
            else:
                launch(**self.sets[0])
        return results

    def calls_for(self, launch: Callable[..., Any]) -> int:
        """How many calls a graph of this launcher needs. A slow one, such as eager torch, needs fewer."""
        if (calls := self.calls) < 2 * _MIN_CALLS:
            return calls
        sample = self.sampler(launch, calls=_MIN_CALLS)
        us = min(sample(), sample())
        while calls >= 2 * _MIN_CALLS and calls * us > _LONG_REPLAY:
            calls //= 2
        return calls

    def sampler(self, launch: Callable[..., Any], captures: int = 1, calls: int | None = None) -> Sampler:
        """Make a sampler that rotates through `captures` graphs, since two captures of a kernel differ a little."""
        count = calls or self.calls
        for inputs in self.sets[: max(count, 2)]:  # a launcher may prepare each set of weights at its first use
            launch(**inputs)
        graphs = [self._capture(launch, count) for _ in range(captures)]
        for graph, _ in graphs:
            graph.replay()

        def sample() -> float:
            graphs.append(graphs.pop(0))
            return self._replay(graphs[0][0]) / count

        return sample

    def chain_sampler(self, launch: Callable[..., Any], captures: int = 1, calls: int | None = None) -> Sampler:
        """Make a sampler of what `launch` adds to a chain: (producer, launch, consumer) less (producer, consumer).

        Behind a copy of itself, a kernel that uses dependent launch would overlap that copy, as it cannot in a model.
        """
        empty, whole = self.prepare_chain(calls), self.sampler(self._linked(launch), captures, calls)
        orders = itertools.cycle([(whole, empty), (empty, whole)])

        def sample() -> float:
            times = {sampler: sampler() for sampler in next(orders)}
            return max(RESOLUTION, times[whole] - times[empty])

        return sample

    def prepare_chain(self, calls: int | None = None) -> Sampler:
        """Capture the chain without the op. An error here is the producer's, and no candidate's."""
        if (count := calls or self.calls) not in self._empty_chains:
            link = self._linked(lambda **_: None)
            self._restore()  # a producer may copy the inputs' values, to write them again before each call
            try:
                for inputs in self.sets:  # a producer may make operands for each set, which must not be captured
                    link(**inputs)
                self._empty_chains[count] = self.sampler(link, 3, count)
            except Exception as error:
                error.add_note("Raised by the op's producer, which must take the op's arguments by name.")
                raise
        return self._empty_chains[count]

    def _linked(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        # torch's own kernels neither start early nor let the next one start early.
        producer, neutral = self._producer, self._unrelated.neg_

        def link(**inputs: Any) -> Any:
            _ = neutral() if producer is None else producer(**inputs)
            result = launch(**inputs)
            neutral()
            return result

        return link

    def _restore(self) -> None:
        if self._updated:
            copy_each(self._updated, self._originals)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> float:
        start, end = self._events
        self._restore()
        if self._flush_buffer is not None:
            self._flush_buffer.sum()  # flushes L2 by reading; writes would leave dirty lines for the kernel to evict
        keep_gpu_busy(microseconds=200)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    def host_time(self, launch: Callable[..., Any]) -> float:
        """Measure the CPU time to queue one eager call, in microseconds."""
        times = []
        for _ in range(7):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(10):
                launch(**self.sets[0])
            times.append((time.perf_counter() - start) * 1e6 / 10)
        torch.cuda.synchronize()
        return statistics.median(times)

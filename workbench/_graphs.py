"""Capture CUDA graphs quickly, and survive a launcher that cannot be captured."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch


class CaptureError(RuntimeError):
    """The launcher does something that a graph cannot record, such as wait for the GPU."""


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_stream() -> torch.cuda.Stream:
    return _side_stream(torch.cuda.current_device())


def keep_gpu_busy(microseconds: float) -> None:
    """Queue a delay of about that long, so that the host gets ahead of the GPU."""
    torch.cuda._sleep(int(microseconds * 2000))


def capture(work: Callable[[], Any], keep_graph: bool = False, pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """As `torch.cuda.graph`, without the garbage collection that makes each capture take a tenth of a second."""
    graph, pool, stream = (
        torch.cuda.CUDAGraph(keep_graph=keep_graph),
        pool or torch.cuda.graph_pool_handle(),
        side_stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # right for an empty batch
        graph.capture_begin(pool)
        try:
            result = work()
            graph.capture_end()
        except Exception as error:
            _abandon(graph, pool)
            reason = str(error).partition("\n")[0]
            raise CaptureError(f"it cannot be captured in a CUDA graph: {reason}") from error
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """A failed capture leaves torch's allocator and random generator believing that it goes on."""
    with contextlib.suppress(RuntimeError):
        graph.capture_end()
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with contextlib.suppress(RuntimeError):
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        empty.capture_end()

"""Capture CUDA graphs quickly, and survive a function that cannot be captured."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..runtime.torch_private import stop_allocating_to_pool

# torch allows one capture at a time in a process.
_lock = threading.RLock()


class CaptureError(RuntimeError):
    """The function does something that a graph cannot record, such as wait for the GPU."""


@contextlib.contextmanager
def aside(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work on `stream`, in order with the current one."""
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


def capture_graph(
    work: Callable[[], Any], stream: torch.cuda.Stream, pool: Any, keep_graph: bool = False, mode: str = "global"
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """As `torch.cuda.graph`, without the garbage collection that makes each capture take a tenth of a second."""
    with _lock, _without_collection(), aside(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # right for an empty batch
        graph = torch.cuda.CUDAGraph(keep_graph=keep_graph)
        graph.capture_begin(pool, capture_error_mode=mode)
        try:
            result = work()
            graph.capture_end()
        except BaseException as error:
            _abandon(graph, pool)
            if not isinstance(error, Exception):
                raise
            reason = str(error).partition("\n")[0]
            raise CaptureError(f"it cannot be captured in a CUDA graph: {reason}") from error
    return graph, result


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might destroy an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """A failed capture leaves torch's allocator and random generator believing that it goes on."""
    with contextlib.suppress(RuntimeError):
        graph.capture_end()
    with contextlib.suppress(RuntimeError):
        stop_allocating_to_pool(pool)
    with contextlib.suppress(RuntimeError):
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        empty.capture_end()

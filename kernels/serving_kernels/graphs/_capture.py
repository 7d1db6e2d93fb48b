"""Capture CUDA graphs quickly, and recover from a function that cannot be captured."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

# torch allows one capture at a time in a process.
_lock = threading.RLock()


class CaptureError(RuntimeError):
    """Raised when a function does something that a CUDA graph cannot capture, such as waiting for the GPU."""


@contextlib.contextmanager
def on_side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the block on `stream`, ordered after the current stream's earlier work and before its later work."""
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
    """Like `torch.cuda.graph`, but without the garbage collection that makes each capture take a tenth of a second."""
    with _lock, _gc_disabled(), on_side_stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # expected for an empty batch
        graph = torch.cuda.CUDAGraph(keep_graph=keep_graph)
        graph.capture_begin(pool, capture_error_mode=mode)
        try:
            result = work()
            graph.capture_end()
        except BaseException as error:
            _abandon(graph, stream)
            if not isinstance(error, Exception):
                raise
            reason = str(error).partition("\n")[0]
            raise CaptureError(f"it cannot be captured in a CUDA graph: {reason}") from error
    return graph, result


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """The collector might destroy an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _abandon(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """Clean up after a failed capture.

    torch takes its allocators and random generators out of capture mode, and gives up the memory pool, only when a
    capture ends well. So the broken capture is ended through the driver, and torch is given an empty one to end.
    """
    from cuda.bindings import driver

    def end_through_driver() -> None:
        status, captured = driver.cuStreamEndCapture(stream.cuda_stream)
        if status == driver.CUresult.CUDA_SUCCESS:
            driver.cuGraphDestroy(captured)

    end_through_driver()
    driver.cuStreamBeginCapture(stream.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        graph.capture_end()
    except RuntimeError:  # torch had cleaned up already, or the context is lost
        end_through_driver()
    graph.reset()

"""Turn a call into something that can be replayed: a CUDA graph on a GPU, or an emulation of one on a CPU."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..runtime.torch_private import has_storage, tree_leaves, tree_map_only
from ._capture import capture_graph, on_side_stream
from ._streams import private_stream

Work = Callable[[], Any]


class _State(threading.local):
    is_capturing = False


_state = _State()


def is_capturing() -> bool:
    """Return whether a `GraphRunner` is warming up or capturing the caller, which must then not wait for the GPU.

    On a CPU it is also true during the padded calls that emulate graph replays.
    """
    return _state.is_capturing


def run_as_capturing(work: Work) -> Any:
    _state.is_capturing = True
    try:
        return work()
    finally:
        _state.is_capturing = False


class _StorageTracker(TorchFunctionMode):
    """Records the storages that a function uses. Kernel launches, ours and Triton's, are seen calling `data_ptr`."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            for value in tree_leaves((args, kwargs)):
                if type(value) in (torch.Tensor, torch.nn.Parameter) and has_storage(value):
                    self.storages.add(value.untyped_storage())
        return func(*args, **(kwargs or {}))


class Recorder:
    """Captures graphs into one memory pool, and keeps alive any memory outside the pool that they point to."""

    def __init__(self, device: torch.device) -> None:
        self._kept: set[torch.UntypedStorage] = set()
        # Each recorder has its own stream, since cuBLAS has one workspace per stream and runners may replay at once.
        self._stream = private_stream(device.index, self) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, work: Work) -> tuple[Callable[[], None], Any]:
        """Return a function that replays `work`, and the result that each replay overwrites."""
        if self._stream is None:
            return _emulate_on_cpu(work, self._warm_up(work))
        with on_side_stream(self._stream):
            self._warm_up(work)
        # The thread-local mode lets other threads keep using the GPU during the capture.
        graph, result = capture_graph(lambda: run_as_capturing(work), self._stream, self._pool, mode="thread_local")
        return graph.replay, result

    def _warm_up(self, work: Work) -> Any:
        with _StorageTracker() as tracker:
            run_as_capturing(work)
        # Run it again as the capture will, since the tracker can change a function's path and makes it recompile.
        result = run_as_capturing(work)
        # Temporaries are gone by now. What is left are weights, and workspaces that a larger call might replace.
        self._kept.update(tracker.storages)
        return result


def _emulate_on_cpu(work: Work, first: Any) -> tuple[Callable[[], None], Any]:
    with torch.inference_mode(False):  # or it could not be written outside that mode
        result = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), first)

    def replay() -> None:
        for kept, new in zip(tree_leaves(result), tree_leaves(run_as_capturing(work)), strict=True):
            if kept is not None:
                kept.copy_(new)

    return replay, result

"""Turn a call into something that can be replayed: a graph on a GPU, and its stand-in on a CPU."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from serving_kernels.runtime.torch_private import tree_leaves, tree_map_only

from ..runtime.torch_private import has_storage
from ._capture import aside, capture_graph

Work = Callable[[], Any]


class _State(threading.local):
    is_capturing = False


_state = _State()


def is_capturing() -> bool:
    """Whether a `GraphRunner` is warming up or capturing the caller, which must then not wait for the GPU.

    On a CPU it also holds in the padded calls that stand in for replays.
    """
    return _state.is_capturing


def on_capture_path(work: Work) -> Any:
    _state.is_capturing = True
    try:
        return work()
    finally:
        _state.is_capturing = False


class _Watcher(TorchFunctionMode):
    """Notes the memory that a function touches. Our launchers and Triton's show theirs by calling `data_ptr`."""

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
    """Captures into one memory pool, and keeps alive the memory from outside it that its graphs point at."""

    def __init__(self, device: torch.device) -> None:
        self._kept: set[torch.UntypedStorage] = set()
        # A stream of its own, since cuBLAS has a workspace for each and two runners may replay at once.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, work: Work) -> tuple[Callable[[], None], Any]:
        """A function that does the work again, and the result that it overwrites."""
        if self._stream is None:
            return _stand_in(work, self._warm_up(work))
        with aside(self._stream):
            self._warm_up(work)
        # Other threads may go on using the GPU meanwhile.
        graph, result = capture_graph(lambda: on_capture_path(work), self._stream, self._pool, mode="thread_local")
        return graph.replay, result

    def _warm_up(self, work: Work) -> Any:
        with _Watcher() as watcher:
            on_capture_path(work)
        # Again, as the capture will run it: being watched can change a function's path, and makes it recompile.
        result = on_capture_path(work)
        # Temporaries are gone by now. What is left are weights, and workspaces that a larger call might replace.
        self._kept.update(watcher.storages)
        return result


def _stand_in(work: Work, first: Any) -> tuple[Callable[[], None], Any]:
    with torch.inference_mode(False):  # or it could not be written outside that mode
        result = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), first)

    def replay() -> None:
        for kept, new in zip(tree_leaves(result), tree_leaves(on_capture_path(work)), strict=True):
            if kept is not None:
                kept.copy_(new)

    return replay, result

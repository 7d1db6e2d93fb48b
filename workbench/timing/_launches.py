"""Count the kernel launches that a call makes."""

from collections.abc import Callable
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.tooling import TorchDispatchMode

from ..common import capture, tensors_in


def count_launches(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """Run `function(*args, **kwargs)` and count the kernel launches that it makes.

    With GPU tensors this is the number of nodes in a captured graph. With CPU tensors it is the Triton
    launches plus the torch operations that compute something, some of which take several on a GPU.
    """
    tensors = tensors_in([args, kwargs]).values()
    if not any(t.is_cuda for t in tensors) and (tensors or not torch.cuda.is_available()):
        counter = _Counter()
        with runtime.interpret(counter.add_launch), counter:
            function(*args, **kwargs)
        return counter.launches

    from cuda.bindings import driver

    function(*args, **kwargs)
    graph, _ = capture(lambda: function(*args, **kwargs), keep_graph=True)
    status, _, nodes = driver.cuGraphGetNodes(graph.raw_cuda_graph())
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuGraphGetNodes failed: {status.name}")
    return nodes


class _Counter(TorchDispatchMode):
    launches = 0

    def add_launch(self, kernel: str, grid: tuple[int, ...]) -> None:
        self.launches += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.launches += not (func.is_view or "empty" in func.name())
        return func(*args, **(kwargs or {}))

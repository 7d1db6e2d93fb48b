"""Capture CUDA graphs on the workbench's side stream, and queue delays on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels.tooling import capture_graph, private_stream, spin_gpu


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return private_stream(device)


def side_stream() -> torch.cuda.Stream:
    return _side_stream(torch.cuda.current_device())


def keep_gpu_busy(microseconds: float) -> None:
    """Queue a delay of about that long, so that the host gets ahead of the GPU."""
    spin_gpu(int(microseconds * 2000))


def capture(work: Callable[[], Any], keep_graph: bool = False, pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    return capture_graph(work, side_stream(), pool or torch.cuda.graph_pool_handle(), keep_graph)

"""Let a launcher that insists on a GPU reach its kernels with CPU or meta tensors, to be interpreted or compiled.

On a machine without a GPU, it is told of an H100.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_H100 = types.SimpleNamespace(
    name="NVIDIA H100", gcnArchName="NVIDIA H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    total_memory=80 * 2**30, L2_cache_size=50 * 2**20, shared_memory_per_block_optin=232_448,
    max_threads_per_multi_processor=2048,
)  # fmt: skip
# Without a GPU each of these can only raise, so answering them changes no launcher that worked.
_ANSWERS = {
    "get_device_properties": lambda device=None: _H100,
    "get_device_capability": lambda device=None: (_H100.major, _H100.minor),
    "get_device_name": lambda device=None: _H100.name,
    "current_device": lambda: 0,
    "synchronize": lambda device=None: None,
    "device": contextlib.nullcontext,
}
_real_properties = torch.cuda.get_device_properties


def _gpu_for(device: Any) -> Any:
    return None if str(device) in ("cpu", "meta") else device


class _DeviceGuard(torch.cuda.device):
    def __init__(self, device: Any) -> None:
        super().__init__(_gpu_for(device))


_ANSWERS_WITH_GPU: dict[str, Any] = {
    "get_device_properties": lambda device=None: _real_properties(_gpu_for(device)),
    "device": _DeviceGuard,
}
_KNOW_BETTER = ("torch", "triton", "serving_kernels", "workbench")


class _TensorsOnGpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda:
            return sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _KNOW_BETTER
        if func is torch.Tensor.cuda:
            return args[0]
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


@contextlib.contextmanager
def as_if_on_gpu() -> Iterator[None]:
    answers: dict[str, Any] = _ANSWERS_WITH_GPU if torch.cuda.is_available() else _ANSWERS
    with mock.patch.multiple(torch.cuda, **answers), _TensorsOnGpu():
        yield

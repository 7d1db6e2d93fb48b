"""Load machine code onto a GPU and launch it on torch's current stream."""

from typing import Any

import torch
from cuda.bindings import driver

from ._nvrtc import Binary

_DEFAULT_SHARED_LIMIT = 48 * 1024


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


class Function:
    """A kernel loaded on one GPU. It is never unloaded, since a captured graph may refer to it."""

    def __init__(self, binary: Binary, device: int) -> None:
        self._device = device
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device))
        module = self._in_context(driver.cuModuleLoadData, binary.cubin)
        self._function = self._in_context(driver.cuModuleGetFunction, module, binary.symbol.encode())
        self._dependent = [_dependent_launch()]

    def _in_context(self, function: Any, *args: Any) -> Any:
        # The calling thread may have another GPU current, or none yet.
        if int(driver.cuCtxGetCurrent()[1]) == int(self._context):
            return _call(function, *args)
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *args)
        finally:
            driver.cuCtxPopCurrent()

    def launch(
        self, grid: tuple[int, ...], block: tuple[int, ...], args: tuple, shared_bytes: int, dependent: bool
    ) -> None:
        if shared_bytes > _DEFAULT_SHARED_LIMIT:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._in_context(driver.cuFuncSetAttribute, self._function, limit, shared_bytes)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared_bytes
        # As Triton and Inductor ask for it: torch.cuda.current_stream takes microseconds.
        config.hStream = torch._C._cuda_getCurrentRawStream(self._device)
        if dependent:
            config.attrs, config.numAttrs = self._dependent, 1
        self._in_context(driver.cuLaunchKernelEx, config, self._function, args if args[0] else 0, 0)

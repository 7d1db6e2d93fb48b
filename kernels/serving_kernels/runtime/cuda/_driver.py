"""Load machine code onto a GPU and launch it on torch's current stream."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from ..target import Start
from ..torch_private import current_stream_handle
from ._nvrtc import Binary

Ints = Sequence[int]

_DEFAULT_SHARED_LIMIT = 48 * 1024


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


class Function:
    """A kernel loaded on one GPU. It is never unloaded, since a captured graph may refer to it."""

    def __init__(self, binary: Binary, device: int) -> None:
        self._device = device
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device))
        self._context_id = int(self._context)
        module = self._in_context(driver.cuModuleLoadData, binary.cubin)
        self._function = self._in_context(driver.cuModuleGetFunction, module, binary.symbol.encode())
        static = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        # The default limit covers static and dynamic shared memory together.
        self._shared_limit = _DEFAULT_SHARED_LIMIT - self._in_context(driver.cuFuncGetAttribute, static, self._function)
        self._library = ctypes.CDLL("libcuda.so.1")
        dependent = driver.CUlaunchAttribute()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        self._dependent = [dependent]

    def _in_context(self, function: Any, *args: Any) -> Any:
        # The calling thread may have another GPU current, or none yet.
        if int(driver.cuCtxGetCurrent()[1]) == self._context_id:
            return _call(function, *args)
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *args)
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, grid: Ints, block: Ints, args: tuple, shared_bytes: int, dependent: bool) -> None:
        if shared_bytes > self._shared_limit:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._in_context(driver.cuFuncSetAttribute, self._function, limit, shared_bytes)
            self._shared_limit = shared_bytes  # it only rises, since a cached launch may still ask for this much
        config = self._config(grid, block, shared_bytes, dependent)
        config.hStream = current_stream_handle(self._device)
        self._in_context(driver.cuLaunchKernelEx, config, self._function, args if args[0] else 0, 0)

    def prepare(
        self, grid: Ints, block: Ints, args: tuple, shared_bytes: int, dependent: bool, positions: Ints, indices: Ints
    ) -> Start:
        """Return a function that repeats the launch, with argument `positions[i]` set to `addresses[indices[i]]`."""
        config, lock = self._config(grid, block, shared_bytes, dependent), threading.Lock()
        params = [ctype(value) for value, ctype in zip(*args, strict=True)]
        param_ptrs = (ctypes.c_void_p * len(params))(*map(ctypes.addressof, params))
        pointer_args = list(zip(positions, indices, strict=True))

        # The driver is called through ctypes, since cuda.bindings would take microseconds to convert the arguments.
        library, current, context, device = self._library, ctypes.c_void_p(), self._context_id, self._device
        arguments = ctypes.c_void_p(config.getPtr()), ctypes.c_void_p(int(self._function)), param_ptrs, None
        current_ref, last_stream = ctypes.byref(current), None

        def start(addresses: list[int]) -> None:
            nonlocal last_stream
            with lock:  # held until the driver has copied the arguments
                for position, index in pointer_args:
                    params[position].value = addresses[index]
                if (stream := current_stream_handle(device)) != last_stream:
                    config.hStream = last_stream = stream
                if library.cuCtxGetCurrent(current_ref) or current.value != context:
                    self._in_context(driver.cuLaunchKernelEx, config, self._function, ctypes.addressof(param_ptrs), 0)
                elif status := library.cuLaunchKernelEx(*arguments):
                    raise RuntimeError(f"cuLaunchKernelEx failed: {driver.CUresult(status).name}")

        return start

    def _config(self, grid: Ints, block: Ints, shared_bytes: int, dependent: bool) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared_bytes
        if dependent:
            config.attrs, config.numAttrs = self._dependent, 1
        return config

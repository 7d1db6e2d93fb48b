"""Pickle what a notebook cell defines, Triton kernels included."""

import contextlib
import functools
import importlib.metadata
import inspect
import io
import linecache
import marshal
import os
import pickle
import pkgutil
import re
import sys
import types
from typing import Any

import cloudpickle
import torch

from ..common import bits, meta_tensor
from ..declaring import is_installed

_OWN_PACKAGES = ("serving_kernels", "workbench")
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_CACHED_FUNCTION = type(functools.cache(print))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.registered: list[types.ModuleType] = []

    def _pickles_by_value(self, name: str) -> bool:
        """Cells, scripts and loose files are pickled as they are in memory. The worker imports packages itself."""
        module, package = sys.modules.get(name), str(name).partition(".")[0]
        if name == "__main__" or module is None:
            return True
        if not getattr(module, "__file__", None):
            return False
        if package in _OWN_PACKAGES or is_installed(package) or package in _distributed():
            return False
        if name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)
        return True

    def reducer_override(self, value: Any) -> Any:
        from triton.runtime.jit import ConstexprFunction, JITFunction

        if isinstance(value, (types.FunctionType, type, types.ModuleType)):
            self._pickles_by_value(value.__name__ if isinstance(value, types.ModuleType) else value.__module__)
        if isinstance(value, types.CodeType):
            filename = value.co_filename
            if filename not in self.sources and not os.path.exists(filename):
                self.sources[filename] = linecache.getlines(filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name
        elif isinstance(value, (JITFunction, ConstexprFunction, _CACHED_FUNCTION)):
            function = value.__wrapped__ if isinstance(value, _CACHED_FUNCTION) else value.fn
            named = getattr(sys.modules.get(function.__module__), function.__qualname__, None)
            if not self._pickles_by_value(function.__module__) and named is value:
                return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
            if isinstance(value, _CACHED_FUNCTION):
                return functools.cache, (function,)
            _require_unchanged(value)
            options = {name: getattr(value, name) for name in _JIT_OPTIONS if hasattr(value, name)}
            return _jit, (type(value), function, options)
        elif isinstance(value, torch.Tensor) and value.is_meta:  # torch's own pickling loses the alignment
            return meta_tensor, (tuple(value.shape), value.stride(), value.storage_offset(), value.dtype)
        elif isinstance(value, torch.Tensor) and re.match(r"torch\.(float[48]|uint[1-6])", str(value.dtype)):
            return _viewed, (bits(value.detach()), value.dtype)  # torch pickles its newer dtypes, but cannot load them
        return super().reducer_override(value)


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype)


def _require_unchanged(kernel: Any) -> None:
    """The worker rebuilds a kernel from its file, so the file must still match the kernel in memory."""
    with contextlib.suppress(OSError, SyntaxError):
        if "".join(inspect.getsourcelines(kernel.fn)[0]) == "".join(kernel.raw_src):
            return
    raise ValueError(f"{kernel.fn.__code__.co_filename} has changed since it was imported: reload it")


@functools.cache
def _distributed() -> frozenset[str]:
    return frozenset(importlib.metadata.packages_distributions())


def _jit(kind: type, function: types.FunctionType, options: dict[str, Any]) -> Any:
    import triton.language

    # Only the globals that the bytecode uses were pickled, and the annotation in `N: tl.constexpr = 1` is not bytecode.
    function.__globals__.setdefault("tl", triton.language)
    return kind(function, **options)


def loads(pickled: bytes) -> Any:
    sources, payload = pickle.loads(pickled)
    # Triton compiles from a kernel's text, and a cell's text exists only in the line cache.
    for filename, lines in sources.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    return pickle.loads(payload)


def dumps(value: Any) -> bytes:
    """Pickle `value` and the text of the cells that define it, for `loads` in another process."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"the op cannot be sent to a worker process: {error}. "
            "Make that object inside the function that uses it, or keep only tensors and plain data."
        ) from error
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return pickle.dumps((pickler.sources, file.getvalue()))

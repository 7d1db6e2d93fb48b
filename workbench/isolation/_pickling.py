"""Pickle what a notebook cell defines, Triton kernels included."""

import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from typing import Any

import cloudpickle
import torch

from .._tensors import meta_tensor

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_CACHED_FUNCTION = type(functools.cache(print))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        from triton.runtime.jit import ConstexprFunction, JITFunction

        if isinstance(value, (types.FunctionType, type)):
            _travels_by_value(value.__module__)
        if isinstance(value, types.CodeType):
            filename = value.co_filename
            if filename not in self.sources and not os.path.exists(filename):
                self.sources[filename] = linecache.getlines(filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name
        elif isinstance(value, (JITFunction, ConstexprFunction, _CACHED_FUNCTION)):
            function = value.__wrapped__ if isinstance(value, _CACHED_FUNCTION) else value.fn
            if _is_importable(value, function):
                return _lookup, (function.__module__, function.__qualname__)
            if isinstance(value, _CACHED_FUNCTION):
                return functools.cache, (function,)
            options = {name: getattr(value, name) for name in _JIT_OPTIONS if hasattr(value, name)}
            return _jit, (type(value), function, options)
        elif isinstance(value, torch.Tensor) and value.is_meta:  # torch's own way loses the alignment
            return meta_tensor, (tuple(value.shape), value.stride(), value.storage_offset(), value.dtype)
        return super().reducer_override(value)


def _is_importable(value: Any, function: Any) -> bool:
    if _travels_by_value(function.__module__):
        return False
    return getattr(sys.modules[function.__module__], function.__qualname__, None) is value


def _travels_by_value(name: str) -> bool:
    """For a cell, a script, or a file loaded by its path. It tells cloudpickle about the last kind."""
    if name == "__main__" or name not in sys.modules:
        return True
    if getattr(sys.modules[name], "__file__", None) and not _can_be_found(name.partition(".")[0], tuple(sys.path)):
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return name in cloudpickle.list_registry_pickle_by_value()


@functools.cache
def _can_be_found(package: str, search_path: tuple[str, ...]) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _lookup(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _jit(kind: type, function: types.FunctionType, options: dict[str, Any]) -> Any:
    import triton.language

    # Only the globals that the bytecode names have travelled, and `N: tl.constexpr = 1` names none.
    function.__globals__.setdefault("tl", triton.language)
    return kind(function, **options)


def _load(sources: dict[str, list[str]], payload: bytes) -> Any:
    # Triton compiles from a kernel's text, and a cell's text exists only in the line cache.
    for filename, lines in sources.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    return pickle.loads(payload)


class _WithSources:
    def __init__(self, sources: dict[str, list[str]], payload: bytes) -> None:
        self._parts = sources, payload

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._parts


def dumps(value: Any) -> bytes:
    """For `pickle.loads` in another process."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"the op cannot be sent to a worker process: {error}. "
            "Make that object inside the function that uses it, or keep only tensors and plain data."
        ) from error
    return pickle.dumps(_WithSources(pickler.sources, file.getvalue()))

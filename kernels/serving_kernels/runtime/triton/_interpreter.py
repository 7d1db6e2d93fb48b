"""Run single launches in Triton's interpreter, without setting TRITON_INTERPRET.

The interpreter replaces the functions of `triton.language` for the whole process. This module puts
them back after each launch, so that one process can both interpret and compile. It relies on Triton's
private API, and is tested on the oldest and the newest Triton that we support.
"""

import contextlib
import dataclasses
import inspect
import itertools
import linecache
import threading
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import triton.compiler.code_generator  # noqa: F401 (it keeps functions of the language, so must not first load patched)
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from . import _arithmetic, _bounds, _constants, _libdevice

language_lock = threading.RLock()

_LAUNCH_OPTIONS = {option.name for option in dataclasses.fields(CUDAOptions)}
_NAMES_IN_REWRITES = ("interpreter_semantic", "_InterpreterComparison")
_rewritten: weakref.WeakKeyDictionary[types.FunctionType, types.CodeType] = weakref.WeakKeyDictionary()
_replaced: dict[int, Any] = {}  # during a launch, the patch of each function of the language, by the function's id


def is_on_cpu(values: Iterable[Any]) -> bool:
    return {tensor.device.type for _, tensor in named_tensors(enumerate(values))} == {"cpu"}


def named_tensors(named: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, value) for name, value in flattened(named) if isinstance(value, torch.Tensor))


def flattened(named: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield (name, value) pairs, with each Python or Triton tuple replaced by its items: `out.ids`, `strides[0]`."""
    for name, value in named:
        if isinstance(value, (tuple, tl.tuple)):
            fields = getattr(value.type, "fields", ()) if isinstance(value, tl.tuple) else getattr(value, "_fields", ())
            names = [f"{name}.{field}" for field in fields] if fields else [f"{name}[{i}]" for i in range(len(value))]
            yield from flattened(zip(names, value, strict=True))
        elif isinstance(getattr(value, "base", None), torch.Tensor):  # a tensor descriptor
            yield f"{name}.base", value.base
        else:
            yield name, value


def arguments_of(kernel: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A launch's arguments by name, with the defaults and without options such as `num_warps`."""
    kwargs = {k: v for k, v in kwargs.items() if k in kernel.arg_names or k not in _LAUNCH_OPTIONS}
    bound = inspect.signature(kernel.fn).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


class Programs:
    """One launch, whose programs can be run in any order."""

    def __init__(self, kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self._kernel, self._arguments = kernel, arguments_of(kernel, args, kwargs)
        self.name: str = kernel.fn.__name__
        self.grid: tuple[int, ...] = (*(grid(self._arguments) if callable(grid) else grid), 1, 1)[:3]
        self.bounds = _bounds.Bounds(self.name, dict(named_tensors(self._arguments.items())))

    def indices(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.grid))

    def run(self, indices: Iterable[tuple[int, ...]], watcher: _bounds.Watcher | None = None) -> None:
        constants = {parameter.name for parameter in self._kernel.params if parameter.is_constexpr}
        with _interpreted_language() as patches:
            self.bounds.enforce(patches)
            values = {k: v if k in constants else _as_value(v) for k, v in self._arguments.items()}
            pointers = {
                k: v.handle for k, v in flattened(values.items()) if k in self.bounds.tensors and k not in constants
            }
            self.bounds.track(patches, pointers, watcher)
            program = _as_python(self._kernel)
            interpreter.interpreter_builder.set_grid_dim(*self.grid)
            try:
                for index in indices:
                    interpreter.interpreter_builder.set_grid_idx(*index)
                    program(**values)
            except (_bounds.OutOfBounds, _libdevice.NotInterpretable) as error:
                error.args = (f"{error}, {kernel_line(error)}",)
                raise


def written_function(code: types.CodeType) -> types.FunctionType | None:
    """The user's kernel or helper that the interpreter rewrote as `code`, or None for Triton's own and plain Python."""
    found = next((function for function, rewritten in _rewritten.items() if rewritten is code), None)
    return None if found is None or found.__module__.startswith("triton.") else found


def kernel_line(error: BaseException) -> str | None:
    """Where in an interpreted kernel the error was raised, if it was."""
    frames = [(f.f_code, n) for f, n in traceback.walk_tb(error.__traceback__) if written_function(f.f_code)]
    if not frames:
        return None
    code, line = frames[-1]
    return f"at line {line}: {linecache.getline(code.co_filename, line).strip()}"


def _as_value(argument: Any) -> Any:
    """A float becomes fp32, as in a real launch. Triton's own conversion leaves it a Python number."""
    if isinstance(argument, float):
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    if isinstance(argument, tuple):
        return interpreter._tuple_create(argument, map(_as_value, argument))
    return interpreter._implicit_cvt(argument)


def _as_python(kernel: Any) -> Callable[..., Any]:
    """The kernel as rewritten for the interpreter. Its globals are a copy, since Triton adds 60 names to them."""
    function = kernel.fn
    cells = dict(zip(function.__code__.co_freevars, (c.cell_contents for c in function.__closure__ or ()), strict=True))
    scope = function.__globals__ | cells
    if function not in _rewritten:
        clone = types.FunctionType(function.__code__, dict(scope), closure=function.__closure__)
        _rewritten[function] = interpreter.FunctionRewriter(clone).rewrite_ast().__code__
    code = _rewritten[function]
    added = {name: getattr(interpreter, name) for name in _NAMES_IN_REWRITES if hasattr(interpreter, name)}
    # A function of the language that was imported by its own name has escaped the patches of its module.
    added |= {
        name: _replaced[id(scope[name])] for name in code.co_names if name in scope and id(scope[name]) in _replaced
    }
    program = types.FunctionType(code, scope | added, argdefs=function.__defaults__)
    program.__kwdefaults__ = function.__kwdefaults__
    return program


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _as_python(helper)(*args, **kwargs)


def _bind_helper(helper: Any, instance: Any, owner: Any = None) -> Any:
    """Makes `x.max(0)` work: such methods are jit functions too."""
    return helper if instance is None else types.MethodType(helper, instance)


@contextlib.contextmanager
def _interpreted_language() -> Iterator[Any]:
    with language_lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")  # NumPy's, about a maximum that a GPU takes in silence
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            patches.set_attr(JITFunction, "__call__", _call_helper)
            patches.set_attr(JITFunction, "__get__", _bind_helper)
            # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 rejects.
            patches.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
            # Triton repeats each integer operation in 64 bits, for an assertion that it makes only in debug mode.
            options = (builder := interpreter.interpreter_builder).options
            patches.set_attr(builder, "options", dataclasses.replace(options, sanitize_overflow=options.debug))
            _arithmetic.apply_patches(patches)
            _constants.apply_patches(patches)
            _libdevice.apply_patches(patches)
            modules = [change for change in patches._changes if isinstance(change[0], types.ModuleType)]
            _replaced.update({id(old): getattr(module, name) for module, name, old in modules if callable(old)})
            yield patches
        finally:
            _replaced.clear()
            patches.restore()

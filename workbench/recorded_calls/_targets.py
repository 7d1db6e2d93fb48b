"""Intercept the calls of a module, a Triton kernel or a function, and undo that afterwards."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

import torch

# Takes the signature that names the arguments, the arguments, and a function that makes the call. Returns its result.
Observer = Callable[[inspect.Signature, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def intercepted(target: Any, observe: Observer) -> tuple[str, contextlib.AbstractContextManager[Any]]:
    """Return the target's name, and a context in which its calls go through `observe`."""
    name = target if isinstance(target, str) else None
    found = _resolved(name) if name is not None else target
    if isinstance(found, torch.nn.Module):
        return name or type(found).__name__, _modules(type(found), found, observe)
    if isinstance(found, type) and issubclass(found, torch.nn.Module):
        return name or found.__name__, _modules(found, None, observe)
    if hasattr(found, "arg_names") and hasattr(found, "run"):
        function = found
        while hasattr(function, "fn"):
            function = function.fn
        return name or function.__name__, _launches(found, observe)
    if name is None or not callable(found) or isinstance(found, type):
        need = "an nn.Module or its class, a Triton kernel, or a function's dotted name, such as 'package.function'"
        raise TypeError(f"target is {found!r} but must be {need}")
    owner_name, _, attribute = name.replace(":", ".").rpartition(".")
    if isinstance(owner := _resolved(owner_name), type):
        return name, _method(owner, attribute, observe)
    return name, _function(found, owner, attribute, observe)


def _resolved(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"target is {name!r}, which is not a dotted name that can be imported: {error}") from None


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # one of torch's built-in functions
        return _ANY_ARGUMENTS


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


def _modules(kind: type, only: torch.nn.Module | None, observe: Observer) -> contextlib.AbstractContextManager[None]:
    """Replacing `__call__` covers subclasses, and instances whose `forward` a library has replaced."""
    original = kind.__call__

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (only is not None and module is not only) or torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return observe(_signature(module.forward), args, kwargs, lambda: original(module, *args, **kwargs))

    return _replaced(kind, "__call__", call)


def _launches(kernel: Any, observe: Observer) -> contextlib.AbstractContextManager[None]:
    # A launch also takes options, such as num_warps.
    named = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in kernel.arg_names]
    signature = inspect.Signature([*named, Parameter("launch_options", Parameter.VAR_KEYWORD)])
    outer_recording = vars(kernel).get("run")

    def run(*args: Any, **kwargs: Any) -> Any:
        # The class's `run` is looked up at each launch, since the interpreter replaces it.
        launch = functools.partial(outer_recording or types.MethodType(type(kernel).run, kernel), *args, **kwargs)
        given = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        return launch() if kwargs.get("warmup") else observe(signature, args, given, launch)

    return _replaced(kernel, "run", run)


def _wrapped(function: Callable[..., Any], observe: Observer, has_self: bool = False) -> Callable[..., Any]:
    signature = _signature(types.MethodType(function, object()) if has_self else function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return observe(signature, args[has_self:], kwargs, lambda: function(*args, **kwargs))

    return call


def _method(owner: type, name: str, observe: Observer) -> contextlib.AbstractContextManager[None]:
    method = inspect.getattr_static(owner, name)
    if isinstance(method, (staticmethod, classmethod)):
        return _replaced(owner, name, type(method)(_wrapped(method.__func__, observe, isinstance(method, classmethod))))
    return _replaced(owner, name, _wrapped(method, observe, has_self=True))


class _Callable:
    """Stands in for a callable object, such as a `torch.ops` operator, and offers its attributes."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@contextlib.contextmanager
def _function(original: Any, owner: Any, name: str, observe: Observer) -> Iterator[None]:
    wrapper = _wrapped(original, observe)
    if not (inspect.isfunction(original) or inspect.isbuiltin(original)):
        wrapper = _Callable(original, wrapper)
    with _replaced(owner, name, wrapper):
        try:
            _rebind(original, wrapper)
            yield
        finally:
            _rebind(wrapper, original)  # also in the modules that were imported meanwhile


def _rebind(old: Any, new: Any) -> None:
    """Replace `old` in the globals of every module, which covers `from x import f` and a notebook's own names."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            namespace.update({name: new for name, value in list(namespace.items()) if value is old})

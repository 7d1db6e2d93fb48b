"""Find the code that a launcher reaches, and list it as text for a diff."""

import functools
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import torch

from serving_kernels.runtime import CudaKernel

from ..declaring import Impl, Op, is_installed, source_text

_TOOLING = ("workbench.declaring.", "workbench.recorded_calls.", "serving_kernels.runtime.")


def reached(*roots: Any) -> list[Any]:
    """The functions and CUDA kernels that the roots reach, and a line of text for each named constant."""
    seen: set[int] = set()

    def visit(name: str, value: Any) -> Iterator[Any]:
        if _is_constant(value):
            if name:
                yield f"{name} = {value!r}"
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, CudaKernel) or _is_editable(value):
                yield value
            for inner_name, inner in _references(name, value):
                yield from visit(inner_name, inner)

    return [part for root in roots for part in visit("", root)]


def listing(parts: list[Any]) -> str:
    """The source of what `reached` returned."""
    return "\n\n".join(dict.fromkeys(_source(part).strip("\n") for part in parts))


def redefined(parts: list[Any]) -> list[str]:
    """The names of the functions that are still in use although a newer definition has taken their name."""
    functions = [part for part in parts if isinstance(part, types.FunctionType)]
    newest = [(function, function.__globals__.get(function.__qualname__)) for function in functions]
    return [
        old.__name__
        for old, new in newest
        if isinstance(new, types.FunctionType) and new.__name__ == old.__name__ and new not in functions
        if _source(new) != _source(old) and inspect.unwrap(new) is not old
    ]


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return len(value) < 100 and all(map(_is_constant, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype))


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    is_ours = package in ("__main__", "serving_kernels", "workbench")
    return module.startswith(_TOOLING) or (not is_ours and is_installed(package))


def _is_editable(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not _is_library(value.__globals__.get("__name__", ""))


def _references(name: str, value: Any) -> list[tuple[str, Any]]:
    if _is_editable(value):
        return _named_in(value)
    if isinstance(value, (Op, Impl)):
        inner = [value.reference if isinstance(value, Op) else value.function]
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, (tuple, list, dict)):
        inner = [each for each in (value.values() if isinstance(value, dict) else value) if not _is_constant(each)]
    elif any(base.__module__.startswith("triton.") for base in type(value).__mro__):  # a kernel, or a constexpr
        inner = [vars(value)[field] for field in ("fn", "value") if field in getattr(value, "__dict__", ())]
    else:
        inner = [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []
    return [(name, each) for each in inner]


def _named_in(function: types.FunctionType) -> list[tuple[str, Any]]:
    """What the function's body names: variables that it closes over, globals, and members of the user's modules."""
    names = list(dict.fromkeys(_names(function.__code__)))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
    found += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    modules = [value for _, value in found if isinstance(value, types.ModuleType) and not _is_library(value.__name__)]
    return found + [(name, vars(module)[name]) for module in modules for name in names if name in vars(module)]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _source(part: Any) -> str:
    if not isinstance(part, types.FunctionType):
        return part if isinstance(part, str) else part.source
    try:
        return textwrap.dedent(source_text(part.__code__))
    except OSError:
        return f"# The source of {part.__name__} is not available."

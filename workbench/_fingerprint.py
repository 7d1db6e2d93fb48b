"""A hash of a function and of everything it reaches: kernels, helpers, CUDA source and constants.

It is the same in every process and on every supported Python, and ignores Python's comments, docstrings
and layout. Installed libraries count by name alone; their versions are recorded apart.
"""

import ast
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from serving_kernels.runtime import CudaKernel

from ._machine import distributions
from ._op import Impl, Op
from ._tensors import bits


def fingerprint(*roots: Any) -> str:
    digest = hashlib.sha256()
    for part in _Walk(roots).parts(roots):
        digest.update(part.encode() + b"\0")
    return digest.hexdigest()[:16]


def source_of(impl: Impl) -> str:
    return fingerprint(impl.function)


def specification_of(op: Op) -> str:
    return fingerprint(op.reference, op.inputs, op.compare, op.writes, op.repeatable)


class _Walk:
    def __init__(self, roots: tuple[Any, ...]) -> None:
        self._seen: dict[int, Any] = {}
        self._own_packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots}

    def _is_library(self, module: str | None) -> bool:
        name = f"{module}."
        if name.startswith("workbench."):
            return not name.startswith("workbench.ops.")
        package = name.partition(".")[0]
        if package == "serving_kernels":
            is_tooling = name.startswith("serving_kernels.runtime.") and not name.endswith("_kernels.")
            return is_tooling or package not in self._own_packages
        is_installed = package in sys.stdlib_module_names or package in distributions()
        return is_installed and package not in self._own_packages and package != "__main__"

    def parts(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, (bool, int, float, str, bytes, range, torch.dtype)):
            yield repr(value)
        elif isinstance(value, (tuple, list)):
            yield f"{len(value)} items"
            for item in value:
                yield from self.parts(item)
        elif isinstance(value, (set, frozenset)):
            yield from self.parts(sorted(value, key=repr))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._object_parts(value)

    def _object_parts(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, dict):
            yield from self.parts(list(value.items()))
        elif isinstance(value, (torch.Tensor, np.ndarray)):
            array = bits(value.detach()).cpu().numpy() if isinstance(value, torch.Tensor) else value
            yield f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(array.tobytes()).hexdigest()}"
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, (Op, Impl)):
            yield from self.parts(value.reference if isinstance(value, Op) else value.function)
        elif isinstance(value, CudaKernel):
            yield from self.parts([value.source, value.name, value._headers, value._options])
        elif isinstance(value, functools.partial):
            yield from self.parts([value.func, value.args, value.keywords])
        elif isinstance(value, types.MethodType):
            yield from self.parts([value.__func__, value.__self__])
        elif isinstance(value, (types.FunctionType, type)) and self._is_library(value.__module__):
            yield value.__qualname__
            yield from self.parts(getattr(value, "__wrapped__", None))
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value, _source(value))
        elif isinstance(value, type):
            yield value.__qualname__
            yield from self.parts([v for v in vars(value).values() if _is_written_method(v)])
        elif kind.__module__.startswith("triton."):
            yield from self._triton_parts(value)
        elif hasattr(value, "__wrapped__"):
            yield from self.parts(value.__wrapped__)
        elif (
            dataclasses.is_dataclass(value)
            or isinstance(value, types.SimpleNamespace)
            or not self._is_library(kind.__module__)
        ):
            yield from self.parts([kind, getattr(value, "__dict__", None)])
        else:
            yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))

    def _triton_parts(self, value: Any) -> Iterator[str]:
        if hasattr(value, "src") and hasattr(value, "fn"):
            if value.fn.__module__.startswith("triton."):
                yield value.fn.__name__
            else:
                yield from self.parts(getattr(value, "do_not_specialize", None))
                yield from self._function_parts(value.fn, value.src)
        elif hasattr(value, "fn"):  # triton.autotune or triton.heuristics
            yield from self.parts(
                [value.fn, list(map(str, getattr(value, "configs", []))), getattr(value, "values", None)]
            )
        else:
            yield from self.parts(value.value if hasattr(value, "value") else str(value))

    def _function_parts(self, function: types.FunctionType, source: ast.AST | str | None) -> Iterator[str]:
        tree = ast.parse(source) if isinstance(source, str) else source
        codes = list(_nested(function.__code__))
        if tree is None:
            for code in codes:
                constants = [c for c in code.co_consts if not isinstance(c, types.CodeType)]
                yield from self.parts([code.co_code, code.co_names, constants])
        else:
            yield from _syntax(tree)
        yield from self.parts([function.__defaults__, function.__kwdefaults__])
        for cell in function.__closure__ or ():
            yield from self.parts(_contents(cell))
        attributes = sorted({name for code in codes for name in code.co_names})
        for name in sorted(set().union(*map(_global_names, codes)) & function.__globals__.keys()):
            yield from self._global_parts(function.__globals__[name], attributes, depth=3)

    def _global_parts(self, value: Any, attributes: list[str], depth: int) -> Iterator[str]:
        yield from self.parts(value)
        if depth and isinstance(value, types.ModuleType) and not self._is_library(value.__name__):
            for name in attributes:
                if name in vars(value):
                    yield from self._global_parts(vars(value)[name], attributes, depth - 1)


def _is_written_method(value: Any) -> bool:
    """Not one that dataclasses or NamedTuple generated, which differ between Pythons."""
    if not isinstance(value, types.FunctionType) or hasattr(value, "__wrapped__"):
        return False
    return value.__module__ not in sys.stdlib_module_names and value.__code__.co_filename != "<string>"


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _global_names(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _source(function: types.FunctionType) -> ast.AST | None:
    """None where there is no source, or where a lambda's lines do not parse alone."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):
        return None


def _syntax(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _syntax(item)
        yield "]"
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # not a docstring
        yield type(node).__name__
        for name, child in ast.iter_fields(node):
            if name not in ("decorator_list", "type_params"):
                yield from _syntax(child)

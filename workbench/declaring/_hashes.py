"""Hashes of a function and of everything it reaches: kernels, helpers, CUDA source and constants."""

import ast
import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib
import json
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from serving_kernels.runtime import CudaKernel
from serving_kernels.tooling import Backends

from ..common import bits
from ._op import Impl, Op
from ._origins import is_installed, nodes_of, parsed, syntax_of

STAMPS = Path(__file__).parents[1] / "stamps.json"
# Our own packages are hashed by name only, like libraries, except for the modules that determine inputs or launches.
_WORKBENCH_SOURCE = ("workbench.builtin_ops.", "workbench.model_shapes._presets.")
_RUNTIME_SOURCE = ("_kernels.", "._launchers.", ".sizes.")
_SEPARATOR = "\0"


def fingerprint(*roots: Any) -> str:
    """A hash that is the same on every machine and supported Python, and ignores comments, docstrings and layout.

    A built-in kernel keeps its hash through any edit that was proven not to change its machine code and launches.
    """
    literal = literal_fingerprint(*roots)
    return restamped().get(literal, literal)


def literal_fingerprint(*roots: Any) -> str:
    return digest(Walk(roots, exact=False).parts(roots))[:16]


@functools.cache
def restamped() -> dict[str, str]:
    """Maps the hash of a built-in kernel's source to the hash under which it was measured."""
    return {entry["source"]: entry["stamp"] for entry in json.loads(STAMPS.read_bytes())["restamped"].values()}


def exact_fingerprint(*roots: Any) -> str:
    """A hash for this installation only. It also covers the bytecode, library versions and the shipped kernels."""
    return digest(Walk(roots, exact=True).parts(roots))[:32]


def loaded_code(*roots: Any) -> dict[tuple[str, str], str]:
    """Hash each function that is reached, as this process has it in memory. The keys are (module, name)."""
    walk = Walk(roots, exact=True)
    digest(walk.parts(roots))
    return walk.loaded


def source_of(impl: Impl) -> str:
    return fingerprint(impl.function)


def timed_source(impl: Impl) -> str:
    """A hash that changes with anything that could change the implementation's time on a given case."""
    return fingerprint(source_of(impl), fingerprint(impl.op.inputs))


def producer_of(op: Op) -> str:
    """The hash of the op's producer, or "" for the neutral one."""
    return "" if op.producer is None else fingerprint(op.producer)


def is_source_of(impl: Impl, source: str) -> bool:
    """Whether `source` is the implementation's hash, or a variant of it that older tables hold.

    Those include how the installed Triton prints an autotune config, and the oldest include absolute paths too.
    """
    roots = (impl.function,)
    older = (Walk(roots, exact=False, whole_paths=paths, whole_configs=True) for paths in (False, True))
    return source == source_of(impl) or any(source == digest(walk.parts(roots))[:16] for walk in older)


def specification_of(op: Op) -> tuple[Any, ...]:
    """Everything that a verdict depends on, besides the implementation."""
    contract = op.writes, op.scratch, op.contiguous, op.repeatable, op._is_adopted
    compare = op.compare if op.distribution is None else (op.compare, op.distribution, op.reseed)
    return op.reference, op.inputs, compare, contract, op.rtol, op.atol, op.allow_tf32, op.allow_fp8_accumulation


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(_SEPARATOR.join(parts).encode()).hexdigest()


class Walk:
    """Walks a value and all that it refers to, and yields the strings to hash."""

    def __init__(
        self, roots: tuple[Any, ...], exact: bool, whole_paths: bool = False, whole_configs: bool = False
    ) -> None:
        self.loaded: dict[tuple[str, str], str] = {}
        self._seen: dict[int, Any] = {}
        self._exact, self._whole_paths = exact, exact or whole_paths
        self._whole_configs = whole_configs
        functions = [root for root in roots if isinstance(root, types.FunctionType)]
        self._own_packages = {function.__module__.partition(".")[0] for function in functions}

    def _is_library(self, module: str | None) -> bool:
        name = f"{module}."
        package = name.partition(".")[0]
        if package == "workbench":
            return not name.startswith(_WORKBENCH_SOURCE)
        if package == "serving_kernels":
            is_tooling = name.startswith("serving_kernels.runtime.") and not name.endswith(_RUNTIME_SOURCE)
            return is_tooling or not (self._exact or package in self._own_packages)
        return package != "__main__" and package not in self._own_packages and is_installed(package)

    def _library_parts(self, module: str | None) -> Iterator[str]:
        if self._exact:
            yield str(getattr(sys.modules.get(str(module).partition(".")[0]), "__version__", ""))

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
        kind, is_record = type(value), dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
        if isinstance(value, dict):
            yield from self.parts(list(value.items()))
        elif isinstance(value, (torch.Tensor, np.ndarray)):
            array = bits(value.detach()).cpu().numpy() if isinstance(value, torch.Tensor) else value
            yield f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(array.tobytes()).hexdigest()}"
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            yield from self._library_parts(value.__name__)
        elif isinstance(value, Backends):
            yield from self.parts([value.launcher(name) for name in ("reference", *value.names)])
        elif isinstance(value, (staticmethod, classmethod, property)):
            yield from self.parts(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, (Op, Impl)):
            yield from self.parts(value.reference if isinstance(value, Op) else value.function)
        elif isinstance(value, CudaKernel):
            yield from self.parts([value.source, value.name, value._headers, value._options])
            yield from filter(None, [value._included])
        elif isinstance(value, functools.partial):
            yield from self.parts([value.func, value.args, value.keywords])
        elif isinstance(value, types.MethodType):
            yield from self.parts([value.__func__, value.__self__])
        elif isinstance(value, types.FunctionType) and hasattr(value, "backends"):  # a shipped op
            yield from self.parts(value.__dict__["__wrapped__"])
            if not self._is_library(value.__module__):
                yield from self.parts(value.backends)
        elif isinstance(value, (types.FunctionType, type)) and self._is_library(value.__module__):
            yield value.__qualname__
            yield from self._library_parts(value.__module__)
            yield from self.parts(getattr(value, "__wrapped__", None))
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value, syntax_of(value.__code__))
        elif isinstance(value, type):
            yield value.__qualname__
            yield from self.parts([member for name, member in vars(value).items() if _is_user_defined(name, member)])
        elif any(base.__module__.startswith("triton.") for base in kind.__mro__):
            yield from self._triton_parts(value)
        elif hasattr(value, "__wrapped__"):
            yield from self.parts(value.__wrapped__)
        elif is_record or not self._is_library(kind.__module__):
            yield from self.parts([kind, getattr(value, "__dict__", None)])
        else:
            yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))

    def _triton_parts(self, value: Any) -> Iterator[str]:
        if hasattr(value, "src") and hasattr(value, "fn"):
            if value.fn.__module__.startswith("triton."):
                yield value.fn.__name__
            else:
                yield from self.parts(getattr(value, "do_not_specialize", None))
                yield from self._function_parts(value.fn, parsed(value.src))
        elif hasattr(value, "fn"):  # triton.autotune or triton.heuristics
            configs = list(map(str, getattr(value, "configs", [])))
            if not self._whole_configs:  # only newer Tritons print this
                configs = [config.removesuffix(", ir_override: None") for config in configs]
            yield from self.parts([value.fn, configs, getattr(value, "values", None)])
            if self._exact and configs:  # what else decides which configs run, and on what
                hooks = [config.pre_hook for config in value.configs]
                yield from self.parts([hooks, value.early_config_prune, value.perf_model, value.configs_top_k])
        else:
            yield from self.parts(value.value if hasattr(value, "value") else str(value))

    def _function_parts(self, function: types.FunctionType, tree: ast.AST | None) -> Iterator[str]:
        codes = list(_nested(function.__code__))
        bytecode = digest(self.parts([(c.co_code, c.co_names, _constants(c)) for c in codes]))
        # We avoid `__module__` and `__qualname__`, which a decorator's wrapper copies from the wrapped function.
        home, own_name = function.__globals__.get("__name__", ""), function.__code__.co_qualname
        if "<" not in own_name and "@pytest_ar" not in function.__globals__:  # pytest rewrites asserts
            self.loaded[home, own_name] = bytecode
        yield bytecode if self._exact or tree is None else ""
        yield _syntax_text(tree)
        yield from self.parts([function.__defaults__, function.__kwdefaults__])
        for cell in function.__closure__ or ():
            yield from self.parts(_contents(cell))
        if hasattr(function, "__wrapped__") and self._is_library(home):
            return  # its globals are the library's, and may be caches
        attributes = sorted({name for code in codes for name in code.co_names})
        names = set().union(*map(_global_names, codes)) & function.__globals__.keys()
        for name in sorted(names - _mutated_globals(tree)):
            yield from self._global_parts(self._global(function.__globals__, name), attributes, depth=3)
        for module in self._imported(function, tree):
            yield from self._global_parts(module, attributes, depth=3)

    def _imported(self, function: types.FunctionType, tree: ast.AST | None) -> Iterator[types.ModuleType]:
        """The user's own modules that the function's body imports."""
        for node in nodes_of(tree, ast.Import, ast.ImportFrom):
            if isinstance(node, ast.Import):
                yield from filter(None, (self._own_module(alias.name, function) for alias in node.names))
            else:
                base = "." * node.level + (node.module or "")
                yield from filter(None, [package := self._own_module(base, function)])
                for alias in node.names:
                    # Importing a submodule would replace whatever else the package offers under its name.
                    offered = vars(package) if package else {}
                    if alias.name not in offered or isinstance(offered[alias.name], types.ModuleType):
                        name = f"{base}{'.' if node.module else ''}{alias.name}"
                        yield from filter(None, [self._own_module(name, function)])

    def _own_module(self, name: str, importer: types.FunctionType) -> types.ModuleType | None:
        if name.startswith(".") or not self._is_library(name):
            with contextlib.suppress(ImportError, TypeError):
                return importlib.import_module(name, importer.__globals__.get("__package__"))
        return None

    def _global(self, namespace: dict[str, Any], name: str) -> Any:
        """Look up a global. A path in the module's folder, such as `__file__`, is made relative to that folder."""
        value, folder = namespace[name], Path(namespace.get("__file__") or "").parent
        if not self._whole_paths and isinstance(value, (str, Path)) and folder.is_absolute():
            with contextlib.suppress(ValueError):  # the value is outside that folder, or is not a path
                return Path(value).relative_to(folder)
        return value

    def _global_parts(self, value: Any, attributes: list[str], depth: int) -> Iterator[str]:
        yield from self.parts(value)
        if depth and isinstance(value, types.ModuleType) and not self._is_library(value.__name__):
            for name in attributes:
                if name in vars(value):
                    yield from self._global_parts(self._global(vars(value), name), attributes, depth - 1)


def _is_user_defined(name: str, member: Any) -> bool:
    """True for a class's own methods and constants. Those that dataclasses or NamedTuple add vary between Pythons."""
    member = getattr(member, "__func__", member)
    if isinstance(member, types.FunctionType):
        is_generated = member.__code__.co_filename == "<string>" or hasattr(member, "__wrapped__")
        return not is_generated and member.__module__ not in sys.stdlib_module_names
    is_descriptor = hasattr(member, "__get__") and not isinstance(member, property)
    return not (is_descriptor or name.startswith(("__", "_field", "_abc")))


def _mutated_globals(tree: ast.AST | None) -> set[str]:
    """The globals that the function itself fills, such as a cache of workspaces. They are state, not source."""
    names = set()
    for node in nodes_of(tree, ast.Subscript, ast.Attribute, ast.Global):
        stores = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if stores or (isinstance(node, ast.Attribute) and node.attr in ("setdefault", "append")):
            names.add(getattr(getattr(node, "value", None), "id", ""))
        elif isinstance(node, ast.Global):
            names.update(node.names)
    return names


def _constants(code: types.CodeType) -> list[Any]:
    return [constant for constant in code.co_consts if not isinstance(constant, types.CodeType)]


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


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


@functools.lru_cache(1024)
def _syntax_text(tree: ast.AST | None) -> str:
    return _SEPARATOR.join(_syntax(tree))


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

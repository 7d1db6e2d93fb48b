"""Keep up with an op and its implementations while their cells are edited and run again."""

import dataclasses
import inspect
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..commands import Tensors, impls_to_tune, with_tensors
from ..declaring import Impl, Op, exact_fingerprint, resolve, specification_of
from ..tuning import CustomTimer, check_space_size
from ..views import running_kernel
from ._sources import listing, reached, redefined


@dataclass(frozen=True)
class Code:
    """An implementation as it is now. `fingerprint` changes with anything that could change its verdicts or times.

    It is empty if the code could not be read.
    """

    impl: Impl
    fingerprint: str
    source: str


class _Declarations:
    """Finds the newest declarations of the targets. Running a cell again makes new objects under the old names."""

    def __init__(self, targets: Sequence[Op | Impl]) -> None:
        self._impls = impls = resolve(targets)
        self._ops = [op := impls[0].op]
        self._is_whole_op = any(isinstance(target, Op) for target in targets)
        # These were replaced before the panel opened, so the user is asking for an old version on purpose.
        self._pinned = {impl.name for impl in impls if op.impls.get(impl.name) is not impl}
        functions = [part for part in reached(op, op.inputs, *impls) if inspect.isfunction(part)]
        namespaces = [function.__globals__ for function in functions]
        namespaces += [shell.user_ns] if (shell := running_kernel()) else []
        self._variables = [
            (namespace, name)
            for namespace in {id(each): each for each in namespaces}.values()
            for name, value in list(namespace.items())
            if _op_of(value) is op
        ]

    def newest(self) -> tuple[Op, list[Impl]]:
        """An implementation whose cell has not run since the op's did still belongs to an earlier op."""
        for namespace, name in self._variables:
            found = _op_of(namespace.get(name))
            if found is not None and found.name == self._ops[0].name and found not in self._ops:
                self._ops.append(found)
        op = self._ops[-1]
        if self._is_whole_op:
            self._impls = [impl for impl in op if not impl.is_peer] or self._impls
        else:
            self._impls = [impl if impl.name in self._pinned else op.impls.get(impl.name, impl) for impl in self._impls]
        return op, self._impls

    def targets(self) -> Sequence[Op | Impl]:
        op, impls = self.newest()
        if self._is_whole_op and impls[0].op is op:
            return [op]
        return [impl if impl.op is op else dataclasses.replace(impl, op=op) for impl in impls]


def _op_of(value: Any) -> Op | None:
    return value.op if type(value) is Impl else value if type(value) is Op else None


class Watcher:
    """`impls` and `narrow` are the tuner's arguments, resolved afresh, and `codes` has each one's code by name."""

    def __init__(
        self, targets: Sequence[Op | Impl], narrow: dict[str, Any], tensors: Tensors, timer: CustomTimer | None
    ) -> None:
        self._declarations = _Declarations(targets)
        self._given_narrow, self._tensors, self._timer = narrow, tensors, timer
        self._declared: list[Op | Impl] = []
        self._parts: list[Any] = []
        self.codes: dict[str, Code] = {}
        self.notes: list[str] = []
        self.update()

    def update(self) -> bool:
        """Look at the code again, and say whether any of it was redefined. Raises if the arguments no longer fit."""
        op, impls = self._declarations.newest()
        declared: list[Op | Impl] = [op, *impls, *(impl for impl in op if impl.is_peer)]
        if is_new := declared != self._declared:
            self._resolve()
            self._declared = declared
        parts = reached(*declared, *_specification(op), self._timer)
        self.notes = [
            f"{i.name} has not been added to the new {op.name}: run its cell too." for i in impls if i.op is not op
        ]
        self.notes += [f"The old {name} is still in use: run the cell that uses it again." for name in redefined(parts)]
        # Reloading a module may swap a function's code, and keep the function.
        parts += [id(part.__code__) for part in parts if isinstance(part, types.FunctionType)]
        is_new, self._parts = is_new or parts != self._parts, parts
        # Hashing a shipped kernel is slow, and no cell can change it without redefining some part.
        hashed = [impl for impl in self.impls if is_new or not _is_shipped(impl)]
        hashes = {impl.name: self._fingerprint(impl) for impl in hashed}
        if not is_new and all(self.codes[name].fingerprint == hashes[name] for name in hashes):
            return False
        self.codes = {
            impl.name: Code(impl, hashes.get(impl.name) or self.codes[impl.name].fingerprint, _source(impl))
            for impl in self.impls
        }
        return True

    def _resolve(self) -> None:
        narrow = dict(self._given_narrow)
        impls = impls_to_tune(with_tensors(self._declarations.targets(), self._tensors, narrow), narrow)
        for impl in impls:
            check_space_size(impl, "local")
        self.impls, self.narrow = impls, narrow
        # An adopted op's inputs are a private copy of the example's tensors, which may be large, so hash them once.
        self._example_hash = exact_fingerprint(impls[0].op.inputs) if impls[0].op._is_adopted else ""

    def _fingerprint(self, impl: Impl) -> str:
        space = {name: list(values) for name, values in impl.space.items()}
        op = [(part is impl.op.inputs and self._example_hash) or part for part in _specification(impl.op)]
        return exact_fingerprint(impl.function, space, impl.configs, impl.where, *op, self._timer)


def _specification(op: Op) -> tuple[Any, ...]:
    return *specification_of(op), op.cases, op.checks, op.cache, op.producer, op.table_case, op.nbytes, op.flops


def _is_shipped(impl: Impl) -> bool:
    modules = [str(getattr(function, "__module__", "")) for function in (impl.function, impl.op.inputs)]
    return all(module.startswith(("serving_kernels.", "workbench.builtin_ops.")) for module in modules)


def _source(impl: Impl) -> str:
    return listing(reached(impl, *_specification(impl.op)))

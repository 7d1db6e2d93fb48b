"""Time two git revisions of an op's implementations in one run, on the same tensors."""

import dataclasses
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from serving_kernels.runtime import tables_dir
from serving_kernels.tooling import LightDispatchMode, table_paths

from ..common import Progress
from ..declaring import DECLARATION, Case, Impl, Unsupported, label
from ..isolation import Revision, discard_idle_worker
from ._bench import run_bench
from ._comparison import Change, Comparison
from ._result import Bench


class RevisedLauncher:
    """Calls an implementation as a revision has it, with the config that the revision's tuned table gives.

    `file` declares the op, and is relative to the repository. It is None for a built-in op.
    """

    def __init__(self, revision: Revision, file: Path | None, op: str, impl: str) -> None:
        self._revision, self._file, self._op, self._name = revision, file, op, impl
        self._impl: Any = None
        self._classes: dict[str, Any] = {}

    def __call__(self, **inputs: Any) -> Any:
        with self._revision.imported():
            if self._impl is not None:
                return self._launch(self._impl, inputs)
            impl = self._find()
            with _RefuseOps(self._revision.namespaces):
                result = self._launch(impl, inputs)
            self._impl = impl
            return result

    def _find(self) -> Any:
        workbench, file = importlib.import_module("workbench"), self._file
        if file is None:
            ops = [workbench.ops[self._op]] if self._op in workbench.ops else []
        elif (self._revision.tree / file).exists():
            module = importlib.import_module(
                f"{file.parent.name}.{file.stem}" if file.name == DECLARATION else file.stem
            )
            ops = [value.op if isinstance(value, workbench.Impl) else value for value in vars(module).values()]
        else:
            ops = []
        for op in ops:
            if isinstance(op, workbench.Op) and op.name == self._op and self._name in op.impls:
                return op[self._name]
        raise Unsupported(f"{self._revision.title} does not have it")

    def _launch(self, impl: Any, inputs: dict[str, Any]) -> Any:
        inputs = {name: self._converted(value) for name, value in inputs.items()}
        try:
            return impl.function(**inputs, **impl._incumbent(inputs))
        except sys.modules["workbench"].Unsupported as error:
            raise Unsupported(str(error)) from None

    def _modules(self) -> list[ModuleType]:
        return [sys.modules[name] for name in sys.modules if name.partition(".")[0] in self._revision.packages]

    def _converted(self, value: Any) -> Any:
        """A launcher may insist on its own revision's dataclasses and named tuples."""
        if not (dataclasses.is_dataclass(value) or hasattr(value, "_fields")):
            return value
        if (name := type(value).__name__) not in self._classes:
            self._classes[name] = next((vars(module)[name] for module in self._modules() if name in vars(module)), None)
        if (kind := self._classes[name]) is None:
            return value
        if isinstance(value, tuple):
            return kind(*value)
        return kind(**{field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init})


class _RefuseOps(LightDispatchMode):
    def __init__(self, namespaces: set[str]) -> None:
        super().__init__()
        self._namespaces = namespaces

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.namespace in self._namespaces:
            raise ValueError(
                f"it calls torch.ops.{func}, of which a process has only one version, so both revisions would run the "
                "same code. Declare the function beneath that op as the implementation."
            )
        return func(*args, **(kwargs or {}))


def compare_launchers(
    impls: Sequence[Impl], sides: Sequence[Revision], file: Path | None, cases: list[Case], cache: str, chain: bool,
    rounds: int, progress: Progress,
) -> Comparison:  # fmt: skip
    """The old side counts as a peer, so that it is still timed if the change mends it."""
    op = impls[0].op
    candidates = [
        Impl(op, f"{impl.name} {side}", RevisedLauncher(revision, file, op.name, impl.name), is_peer=side == "before")
        for impl in impls
        for side, revision in zip(("before", "after"), sides, strict=True)
    ]
    try:
        bench = run_bench(candidates, cases, cache, rounds, True, progress, chain)
    finally:
        discard_idle_worker()
    notes = [f"Left out: {reason}" for reason in bench.left_out]
    notes += [f"{t.impl} is timed, but wrong at {label(t.case)}: {t.fault}" for t in bench.timings if t.fault]
    if not (changes := _changes(bench)):
        raise ValueError("\n".join([f"no implementation of {op.name} could be timed in both revisions", *notes]))
    if any(path.is_relative_to(tables_dir()) for path in table_paths(op.name, bench.machine.arch)):
        notes.append(
            "Your own tuned table of this op overrides both revisions' tables, so a change to those may not show."
        )
    notes.append("Both sides were checked, and then took turns in one run.")
    return Comparison(op.name, bench.machine, bench.method, sides[0].title, sides[1].title, changes, notes)


def _changes(bench: Bench) -> list[Change]:
    timings, changes = {(timing.impl, label(timing.case)): timing for timing in bench.timings}, []
    for (candidate, case), after in timings.items():
        name, _, side = candidate.rpartition(" ")
        if side == "after" and (before := timings.get((f"{name} before", case))):
            ratio = bench._ratio(before, after)
            changes.append(Change(name, after.case, bench._us(before), bench._us(after), ratio))
    return changes

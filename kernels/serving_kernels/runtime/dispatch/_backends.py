"""Choose a built-in op's back end and config, and call it.

An op is a package with `reference.py` and one `<backend>_impl.py` per back end. Each defines a function, the launcher,
with the op's name and the same positional parameters; a back end's keyword-only parameters are its config.
A back end may also define `untuned(case)`, which returns its config for a GPU that has no tuned table.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..files import explain_unwritable_cache
from ..modes import interpret
from ..target import NoGpuError, capability, dry_run, recording
from ..torch_private import FakeTensor
from . import _tables
from ._table_format import Value


class Backends:
    def __init__(
        self,
        op: str,
        package: str,
        table_case: Callable[..., dict[str, Value]],
        untuned: str,
        empty: Callable[..., Any] | None = None,
        optional_fields: Mapping[str, Value] | None = None,
    ) -> None:
        """`shipped_op` documents the arguments from `table_case` on."""
        folder = Path(sys.modules[package].__path__[0])
        self.op, self._table_case, self._empty = op, table_case, empty
        self.names = sorted(path.stem.removesuffix("_impl") for path in folder.glob("*_impl.py"))
        self._package, self._untuned = package, untuned
        self._modules: dict[str, ModuleType] = {}
        _tables.shipped_tables[op], _tables.optional_fields[op] = folder / "tuned", dict(optional_fields or {})

    def run(self, backend: str, *args: Any) -> Any:
        """Call a back end's launcher with `args`, the first of which is a tensor."""
        device = args[0].device
        if backend not in ("auto", "reference", *self.names):
            known = ", ".join(map(repr, ("auto", "reference", *self.names)))
            raise ValueError(f"backend is {backend!r} but {self.op} has {known}")
        if isinstance(args[0], FakeTensor):
            return self._empty(*args) if self._empty else None
        target = capability(device)
        if backend == "reference" or (backend == "auto" and not target):
            with torch.no_grad():
                return self.launcher("reference")(*args)
        if not target and (backend, device.type) != ("triton", "cpu"):
            raise NoGpuError(f"backend {backend!r} needs tensors on a GPU, but they are on {device}")
        choice = self._choose(backend, target, self._table_case(*args))
        with _launching_on(device), _recording_triton(device):
            try:
                return self.launcher(choice.backend)(*args, **choice.config)
            except Exception as error:
                explain_unwritable_cache(error)
                # Only the launch can tell that a config asks for more than a kernel or a GPU allows.
                error.add_note(f"{self.op} ran {choice.backend} with {dict(choice.config)}, from {choice.origin}")
                raise

    def _choose(self, backend: str, target: int, case: dict[str, Value]) -> _tables.Choice:
        named = None if backend == "auto" else backend
        if target and (choice := _tables.tuned_choice(self.op, f"sm_{target}", case, backend=named)):
            self._check(choice)
            return choice
        backend = named or self._untuned
        untuned = getattr(self._module(backend), "untuned", None)
        return _tables.Choice(backend, untuned(case) if untuned else {}, "its defaults")

    def launcher(self, backend: str) -> Callable[..., Any]:
        return getattr(self._module(backend), self.op)

    def _module(self, backend: str) -> ModuleType:
        # A back end is imported at first use, so that `import serving_kernels` does not load Triton.
        if backend not in self._modules:
            name = backend if backend == "reference" else f"{backend}_impl"
            self._modules[backend] = importlib.import_module(f"{self._package}.{name}")
        return self._modules[backend]

    def _check(self, choice: _tables.Choice) -> None:
        if choice.backend not in self.names:
            raise ValueError(f"{choice.origin}.backend is {choice.backend!r} but must be one of {self.names}")
        defaults = self.launcher(choice.backend).__kwdefaults__ or {}
        for name, value in choice.config.items():
            if name not in defaults:
                raise ValueError(f"{choice.origin}.config.{name} is not one of {', '.join(defaults)}")
            if type(value) is not type(defaults[name]):
                raise ValueError(f"{choice.origin}.config.{name} is {value!r} but must be like {defaults[name]!r}")
            # Every other number in a built-in config is a tile size or a count of threads or warps.
            if type(value) is int and name.endswith("STAGES"):
                if value < 1:
                    raise ValueError(f"{choice.origin}.config.{name} is {value} but must be at least 1")
            elif type(value) is int and (value < 1 or value & (value - 1)):
                raise ValueError(f"{choice.origin}.config.{name} is {value} but must be a power of two")


def _recording_triton(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Record Triton launches, which any launcher may make once Triton is imported. CUDA kernels record their own."""
    if (launches := recording.get()) is None or device.type != "cuda" or "triton" not in sys.modules:
        return contextlib.nullcontext()
    from ..triton import recording_launches

    return recording_launches(launches, device)


def _launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if dry_run.get() is not None:
        return contextlib.nullcontext()
    if device.type == "cpu":
        return interpret()
    # Triton launches on the current device, wherever the tensors are.
    is_current = device.index == torch.cuda.current_device()
    return contextlib.nullcontext() if is_current else torch.cuda.device(device)

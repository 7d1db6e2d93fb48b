"""Turn recorded calls of a function of `serving_kernels` into the arguments of its built-in op."""

import inspect
import pkgutil
from typing import Any
from unittest import mock

from serving_kernels.tooling import Backends

from ..declaring import Op, ZeroedAllocations
from ._calls import Calls


class _Reached(Exception):
    """Ends a public function where it would launch, and carries the launcher's arguments."""


def as_launcher_calls(calls: Calls, op: Op) -> Calls:
    """A public function checks and packs its arguments before it launches, so run it up to that point.

    Calls of anything else, and calls that are meant for a user's op, are returned as they are.
    """
    is_ours = calls._target.startswith("serving_kernels.") and not calls._is_mapped
    if not (is_ours and getattr(op.reference, "__module__", "").startswith("serving_kernels.")):
        return calls
    if not hasattr(public := pkgutil.resolve_name(calls._target), "backends"):
        return calls
    names, original, ours = list(inspect.signature(op.reference).parameters), Backends.run, object()
    ran: set[str] = set()

    def run(backends: Backends, backend: Any, *args: Any) -> Any:
        if backend is not ours:  # another thread's call
            return original(backends, backend, *args)
        ran.add(backends.op)
        raise _Reached(dict(zip(names, args, strict=False)) if backends.op == op.name else None)

    def convert(result: Any = None, **arguments: Any) -> dict[str, Any] | None:
        try:
            with ZeroedAllocations():
                inspect.unwrap(public)(**arguments | {"backend": ours})
        except _Reached as reached:
            return reached.args[0]
        return None

    with mock.patch.object(Backends, "run", run):
        converted = calls.map(convert)
    if not len(converted):
        others = " and ".join(sorted(ran))
        raise ValueError(f"the calls of {calls._target} ran {others}, not {op.name}: use that op, or use calls.map")
    converted._optional = set(names)
    return converted

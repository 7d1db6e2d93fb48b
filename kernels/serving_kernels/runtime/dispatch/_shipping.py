"""`shipped_op`, the decorator that turns a function into one of the package's public ops."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch

from ..torch_private import increment_versions, is_functional_on_cpu
from . import _torch_ops
from ._backends import Backends
from ._launch_cache import LaunchCache
from ._parameters import Parameters
from ._table_format import Value

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class ShippedOp(Protocol[P, R]):
    backends: Backends

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def shipped_op(
    *,
    table_case: Callable[..., dict[str, Value]],
    untuned: str,
    empty: Callable[..., Any] | None = None,
    writes: str | None = None,
    optional_fields: Mapping[str, Value] | None = None,
    when_traced: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, R]], ShippedOp[P, R]]:
    """Decorate the function in an op's `__init__.py`, which checks shapes and then calls `<itself>.backends.run`.

    The function's annotations determine the op's type and device checks and its `torch.ops` schema.
    The op also gets its folder's back ends and tuned tables, the launch cache, and a fake implementation.

    table_case: takes a launcher's arguments and returns the fields that tables are searched by, most important first.
        None is not a value. The batch size is called `tokens` or `rows`, and is rounded up to a power of two.
    untuned: the back end that `auto` uses on a GPU that has no table.
    empty: takes a launcher's arguments and allocates its results, if any. With fake tensors it replaces the launcher.
    writes: the argument that the op overwrites.
    optional_fields: a default for each field that was added to `table_case` after a release.
    when_traced: is called as `(op, **arguments)`, adapts the arguments that a schema cannot hold, and calls `op`.
    """

    def ship(function: Callable[P, R]) -> ShippedOp[P, R]:
        name, parameters = function.__name__, Parameters(function)

        def checked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = parameters.checked(parameters.by_name(args, kwargs))
            result = cast(Any, function)(**given)
            if writes and (written := given.get(writes)) is not None:
                # Autograd and GraphRunner read the version counter to tell what a kernel has overwritten.
                increment_versions(written if isinstance(written, tuple) else (written,))
            return result

        containers = {*parameters.dataclasses, *parameters.tuples}
        cached = LaunchCache(checked, parameters.positional, containers, writes).call
        op = _torch_ops.register(name, parameters, writes, cached)

        def traced(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = parameters.by_name(args, kwargs)
            parameters.require_complete(given)
            return when_traced(op, **given) if when_traced else op(**given)

        def traced_eagerly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # `torch.func.functionalize` refuses a custom op that writes, but can follow the reference on a CPU.
            is_reference = kwargs.get("backend", "auto") in ("auto", "reference")
            if is_reference and any(map(is_functional_on_cpu, (*args, *kwargs.values()))):
                return checked(args, kwargs)
            return traced(args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return traced(args, kwargs) if torch.compiler.is_compiling() else cached(args, kwargs, traced_eagerly)

        # Dynamo limits the recompilations per code object, so each op gets its own code object.
        call.__code__ = call.__code__.replace(co_name=name)
        shipped = cast(ShippedOp[P, R], functools.wraps(function)(call))
        vars(shipped)["__signature__"] = parameters.signature  # for tools that do not follow `__wrapped__`
        shipped.backends = Backends(name, function.__module__, table_case, untuned, empty, optional_fields)
        return shipped

    return ship

"""The decorator that ships an op."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch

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

    From the function's annotations come checks of the arguments' types and device, and the op's `torch.ops` schema.
    The op also gets its folder's back ends and tuned tables, the launch cache, and a fake implementation.

    table_case: takes a launcher's arguments, and gives the fields that tables are searched by, most important first.
    untuned: the back end that `auto` uses on a GPU that has no table.
    empty: takes a launcher's arguments and allocates its results, if it returns any. It is all that fake tensors get.
    writes: the argument that the op overwrites.
    optional_fields: a default for each field that was added to `table_case` after a release.
    when_traced: `(op, **arguments)`, for arguments that a schema cannot hold. It adapts them and calls `op`.
    """

    def ship(function: Callable[P, R]) -> ShippedOp[P, R]:
        name, parameters = function.__name__, Parameters(function)

        def checked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = parameters.checked(parameters.by_name(args, kwargs))
            result = cast(Any, function)(**given)
            if writes and (written := given.get(writes)) is not None:
                # So that autograd, and a graph runner that lends its inputs, can tell what a kernel has overwritten.
                torch.autograd.graph.increment_version(written)
            return result

        containers = {*parameters.dataclasses, *parameters.tuples}
        cached = LaunchCache(checked, parameters.positional, containers, writes).call
        op = _torch_ops.register(name, parameters, writes, cached)

        def traced(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = parameters.by_name(args, kwargs)
            return when_traced(op, **given) if when_traced else op(**given)

        def call(*args: Any, **kwargs: Any) -> Any:
            return traced(args, kwargs) if torch.compiler.is_compiling() else cached(args, kwargs, traced)

        # Dynamo allows a code object only a few compilations, so each op gets its own.
        call.__code__ = call.__code__.replace(co_name=name)
        shipped = cast(ShippedOp[P, R], functools.wraps(function)(call))
        shipped.backends = Backends(
            name, function.__module__,
            untuned=untuned, table_case=table_case, empty=empty, optional_fields=optional_fields,
        )  # fmt: skip
        return shipped

    return ship

"""Register an op under `torch.ops.serving_kernels`, which is how `torch.compile` and other tracers see it.

Eager calls bypass `torch.ops`, because the dispatcher would add to their host time.
"""

import dataclasses
import inspect
import types
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch

from ..overlap import Overlap
from ._launch_cache import Call
from ._parameters import Parameters, union_members

_TRACEABLE = (torch.Tensor, bool, int, float, str, types.NoneType, torch.SymInt, torch.SymFloat)
_libraries: dict[str, torch.library.Library] = {}


def register(name: str, parameters: Parameters, writes: str | None, run: Call) -> Callable[..., Any]:
    """Define the op, and return a function that takes its arguments by name and calls it through `torch.ops`.

    A schema holds only tensors and plain values, so a dataclass is flattened into its fields, and a tuple is left out.
    A parameter that is a number or a tensor becomes two: the number, and `<name>_tensor`, which overrides it.
    An op with an optional output gets a second op, `<name>_into`, which takes the output first and returns nothing.
    """
    fields = {key: [field.name for field in dataclasses.fields(kind)] for key, kind in parameters.dataclasses.items()}
    flat, mutated = _flattened(parameters)
    returns = parameters.signature.return_annotation
    is_named_tuple = hasattr(returns, "_fields")

    def implementation(given: dict[str, Any]) -> Any:
        for key in parameters.numbers_or_tensors:
            if (tensor := given.pop(f"{key}_tensor", None)) is not None:
                given[key] = tensor
        for key, kind in parameters.dataclasses.items():
            given[key] = kind(**{field: given.pop(field) for field in fields[key] if field in given})
        written, result = given.get(writes or ""), run((), given)
        if written is not None and (result is written) != bool(out):  # a traced call would return something else
            rule = "must return it, since it is optional" if out else "must not return it"
            raise TypeError(f"{name} writes {writes} and so {rule}")
        return result

    def implementation_into(given: dict[str, Any]) -> None:
        try:
            implementation(dict(given))
        except Overlap:  # Inductor may give the output the memory of an input that it was cloned from
            given.pop(out).copy_(implementation(given))

    out = writes if writes in flat and flat[writes].default is None else ""
    if out:
        output = flat.pop(out).replace(annotation=torch.Tensor, default=Parameter.empty)
        into = _define(f"{name}_into", [output, *flat.values()], None, [out, *mutated], implementation_into)
    elif writes in flat:
        mutated.append(writes)
    results = tuple[(torch.Tensor,) * len(returns._fields)] if is_named_tuple else returns  # type: ignore[misc]
    functional = _define(name, list(flat.values()), results, mutated, implementation)

    def through_torch_ops(**given: Any) -> Any:
        for key, number in parameters.numbers_or_tensors.items():
            if isinstance(given.get(key), torch.Tensor):
                given[key], given[f"{key}_tensor"] = number(0), given[key]
        for key, names in fields.items():
            if (value := given.pop(key, None)) is not None:
                given.update({field: getattr(value, field) for field in names})
        if out and given.get(out) is not None:
            output = given.pop(out)
            _call(into, given, output)  # by position, because Dynamo has rules of its own for a keyword named `out`
            return output
        given.pop(out, None)
        result = _call(functional, given)
        return returns(*result) if is_named_tuple else result

    return through_torch_ops


def _flattened(parameters: Parameters) -> tuple[dict[str, Parameter], list[str]]:
    """The parameters of the schema, and the dataclass fields among them that are marked as written."""
    flat: list[Parameter] = []
    mutated: list[str] = []
    for name, parameter in parameters.signature.parameters.items():
        if kind := parameters.dataclasses.get(name):
            fields = inspect.signature(kind, eval_str=True).parameters.values()
            if parameter.default is None and any(each.default is Parameter.empty for each in fields):
                raise TypeError(f"{name} is optional, so every field of {kind.__name__} needs a default")
            flat += fields
            mutated += [field.name for field in dataclasses.fields(kind) if field.metadata.get("written")]
        elif number := parameters.numbers_or_tensors.get(name):
            flat.append(parameter.replace(annotation=number))
            flat.append(parameter.replace(name=f"{name}_tensor", annotation=torch.Tensor | None, default=None))
        elif {torch.Tensor, types.NoneType} <= {*union_members(parameter.annotation)}:
            flat.append(parameter.replace(annotation=torch.Tensor | None))
        elif name not in parameters.tuples:
            flat.append(parameter)
    return {each.name: each.replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for each in flat}, mutated


def _define(name: str, flat: list[Parameter], returns: Any, mutated: list[str], run: Callable[..., Any]) -> Any:
    flat = sorted(flat, key=lambda each: each.default is not Parameter.empty)  # a required keyword moves forward
    names = [each.name for each in flat]

    def kernel(*args: Any) -> Any:
        return run(dict(zip(names, args, strict=False)))  # the dispatcher leaves out trailing defaults

    vars(kernel)["__signature__"] = inspect.Signature(flat, return_annotation=returns)
    _libraries.pop(name, None)  # unregisters the op, if its module is being imported again
    library = _libraries[name] = torch.library.Library("serving_kernels", "FRAGMENT")
    library.define(name + torch.library.infer_schema(kernel, mutates_args=mutated), tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # no gradients, as in an eager call
    # On fake tensors an op runs its checks and allocates its results, and launches nothing.
    torch.library.register_fake(f"serving_kernels::{name}", kernel, lib=library)
    return getattr(torch.ops.serving_kernels, name)


def _call(op: Any, given: dict[str, Any], *first: torch.Tensor) -> Any:
    if all(isinstance(value, _TRACEABLE) for value in given.values()):
        return op(*first, **given)
    # Dynamo treats a NumPy number as a tensor, so a call that has one runs outside the compiled graph.
    return torch.compiler.disable(_with_plain_numbers)(op, given, *first)


def _with_plain_numbers(op: Any, given: dict[str, Any], *first: torch.Tensor) -> Any:
    plain = {name: value.item() if type(value).__module__ == "numpy" else value for name, value in given.items()}
    return op(*first, **plain)

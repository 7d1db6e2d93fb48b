"""Make an op and an implementation out of someone's launcher, a reference and one example call."""

import contextlib
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch

from serving_kernels.tooling import Autotuned, version_counter

from ..common import bits, copies_on, tensors_in
from ._absent_gpu import as_if_on_gpu
from ._autotuned import all_configs, running_with
from ._inputs import device
from ._op import AUTOTUNED, Function, Impl, Inputs, Op, call_as_given, op, with_configs


def adopted_op(
    launcher: Function, reference: Function, args: Sequence[Any], kwargs: Inputs, options: Mapping[str, Any]
) -> tuple[Op, list[str]]:
    """Also returns the names that were given to the positional arguments."""
    positional = _positional_names(reference, args, kwargs)
    example = copies_on("cpu", dict(zip(positional, args, strict=True)) | kwargs)
    if not tensors_in(example):
        raise ValueError("the example call has no tensor: pass the launcher's arguments after the reference")
    by_name = functools.partial(call_as_given, reference, positional)
    name = getattr(getattr(launcher, "func", launcher), "__name__", "")
    name = name if re.fullmatch(r"\w+", name) else "kernel"
    settings: dict[str, Any] = {"name": name, "writes": _written_by(by_name, _inputs(example))} | dict(options)
    declared = op(inputs=functools.partial(_inputs, example), **settings)(by_name)
    declared._is_adopted = True
    return declared, positional


def adopted_impl(declared: Op, launcher: Function, positional: list[str], autotuned: Sequence[Autotuned]) -> Impl:
    configs, prefixes = all_configs(autotuned)
    arguments = list(declared.inputs(**declared.cases[0]))
    tunable = [name for name in dict.fromkeys(name for c in configs for name in c) if name not in arguments]

    def launch(*args: Any, **kwargs: Any) -> Any:
        config = {name: kwargs.pop(name) for name in tunable if name in kwargs}
        is_on_gpu = _is_on_gpu((*args, *kwargs.values()))
        if is_on_gpu and not config:  # the path whose host time is measured
            return call_as_given(launcher, positional, *args, **kwargs)
        with contextlib.nullcontext() if is_on_gpu else as_if_on_gpu(), running_with(config, prefixes):
            return call_as_given(launcher, positional, *args, **kwargs)

    # The source hash follows a function into its own package, so an edit to an installed kernel is noticed.
    functools.update_wrapper(launch, launcher, updated=())
    if str(launch.__module__).partition(".")[0] in ("torch", "triton", "None"):
        launch.__module__ = __name__
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in arguments]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=AUTOTUNED) for name in tunable]
    vars(launch)["__signature__"] = inspect.Signature(parameters)
    impl = Impl(declared, declared.name, launch)
    if len(configs) > 1:
        impl = with_configs(impl, [{name: c[name] for name in tunable if name in c} for c in configs])
    declared.impls[impl.name] = impl
    return impl


def _is_on_gpu(values: tuple[Any, ...]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)] or tensors_in(values).values()
    return any(tensor.is_cuda for tensor in tensors)


def _inputs(example: Inputs) -> Inputs:
    return copies_on(str(device()), example)


def _positional_names(reference: Function, args: Sequence[Any], kwargs: Inputs) -> list[str]:
    try:
        signature = inspect.signature(reference)
    except ValueError:  # one of torch's built-in functions
        return [f"arg{i}" for i in range(len(args))]
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"the reference must take the example's arguments, as the launcher does: {error}") from None
    named = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[i] if i < len(named) else f"arg{i}" for i in range(len(args))]


def _written_by(reference: Function, inputs: Inputs) -> list[str]:
    """A tensor's version counts writes, even those that leave its values as they were."""
    with torch.inference_mode(False), torch.no_grad():
        tensors = tensors_in(inputs := copies_on(str(device()), inputs))
        before = {path: (version_counter(tensor), bits(tensor).clone()) for path, tensor in tensors.items()}
        reference(**inputs)
    return [
        path
        for path, (version, values) in before.items()
        if version_counter(tensors[path]) != version or not torch.equal(bits(tensors[path]), values)
    ]

"""The `tensors=` argument of the commands: run an op on recorded calls, or on tensors from a file."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from serving_kernels.tooling import Rule

from ..checking import load_tensors
from ..declaring import Case, Impl, Inputs, Op, label, parameters_of, resolve
from ..model_shapes import Router, cases_of, is_shaped_by_models, name_of
from ..recorded_calls import Calls, each_sample, holds_calls, is_recorded, on_calls

Tensors = Calls | str | os.PathLike[str] | None


def with_tensors(targets: Sequence[Op | Impl], tensors: Any, narrow: dict[str, Any]) -> Sequence[Op | Impl]:
    """Attach the targets to an op whose cases and inputs are `tensors`.

    This takes the keywords that choose cases out of `narrow`, and applies them. If the op has a case or config
    parameter named `tensors`, the value goes into `narrow` instead.
    """
    if tensors is None:
        return targets
    impls = resolve(targets)
    op, swept = impls[0].op, {name for impl in impls for name in impl.space}
    if "tensors" in {*parameters_of(op.cases), *swept} and not isinstance(tensors, Calls):
        narrow["tensors"] = tensors
        return targets
    own = {*([] if is_recorded(op) else parameters_of(op.cases)), "model"} - swept
    wanted = {name: narrow.pop(name) for name in list(narrow) if name in own}
    derived = on_calls(op, as_calls(tensors), wanted, functools.partial(_first_case, op))
    derived.impls = {impl.name: dataclasses.replace(impl, op=derived) for impl in op}

    def attached(impl: Impl) -> Impl:
        return derived[impl.name] if op.impls.get(impl.name) is impl else dataclasses.replace(impl, op=derived)

    return [derived if isinstance(target, Op) else attached(target) for target in targets]


def as_calls(tensors: Any) -> Calls:
    if isinstance(tensors, Calls):
        return tensors
    if not isinstance(tensors, (str, os.PathLike)):
        raise TypeError(f"tensors is {type(tensors).__name__} but must be recorded calls, or a safetensors file's path")
    path = os.path.expanduser(tensors)
    return Calls.load(path) if holds_calls(path) else Calls._of(path, load_tensors(path))


def cases_to_check(op: Op, narrow: Mapping[str, Any]) -> list[Case]:
    """The op's cases and edge cases. Of recorded calls it is every sample, and `sample=` chooses one."""
    if not is_recorded(op):
        return cases_of(op, op.checks, narrow)
    samples = each_sample(op)
    chosen = cases_of(dataclasses.replace(op, cases=samples), [], narrow)
    if not (cases := [case for case in chosen if case in samples]):
        raise ValueError(f"no recorded call has {label(narrow)}; the signatures are: {'; '.join(map(label, op.cases))}")
    return cases


def _first_case(op: Op, arguments: Inputs, wanted: Case) -> Case:
    """The op's first case with the wanted values. A recorded routing rule also says which model it is."""
    rule, logits = arguments.get("rule"), arguments.get("logits")
    has_router = is_shaped_by_models(op) and "model" in parameters_of(op.cases)
    if has_router and isinstance(rule, Rule) and isinstance(logits, torch.Tensor) and logits.dim() == 2:
        wanted = wanted | {"model": name_of(Router(logits.shape[1], arguments.get("bias") is not None, rule))}
    return cases_of(op, [], {name: [value] for name, value in wanted.items()})[0]

"""Turn a command's `model=` argument into cases of an op."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch

from serving_kernels.tooling import checked_rule

from ..declaring import Case, Op, distinct, grid, narrowed, parameters_of, values_of
from ._config import read_model
from ._model import Model
from ._presets import DESCRIPTION, PRESETS, Router, RouterName, name_of, router_named, unknown_model


def cases_of(op: Op, extra: list[Case], wanted: Mapping[str, Any]) -> list[Case]:
    """Select cases as `narrowed` does, after replacing each model by its values for the op's parameters."""
    if "model" not in wanted or _has_own_model(op):
        return narrowed(op.cases, extra, wanted)
    shapes = [shape_for(op, model) for model in values_of(wanted["model"])]
    if not all(shapes):
        known = ", ".join(parameters_of(op.cases)) or "none"
        raise ValueError(f"model sets none of the parameters of {op.name}: {known}")
    chosen: list[Case] = []
    for values in grid(**{**wanted, "model": shapes}):
        shape = values.pop("model")
        single = {name: [value] for name, value in (shape | values).items()}
        if "model" not in shape:
            # An edge case that happens to have the model's sizes must not replace all the ordinary cases.
            chosen += narrowed(op.cases, [], single)
        chosen += narrowed(op.cases, extra, single)
    return distinct(chosen)


def shape_for(op: Op, model: Any) -> Case:
    """The values that `model` gives to the op's parameters, if any."""
    if _has_own_model(op):
        return {"model": model}
    found = _resolve(model)
    router = Router(*found[:3])
    rule = checked_rule(router.rule, torch.empty(0, router.experts, device="meta"), None)
    shape = {"model": name_of(router._replace(rule=rule)), "experts": router.experts, "top_k": rule.top_k}
    if isinstance(found, Model):
        shape |= {"hidden": found.hidden, "vocab": found.vocab}
        shape |= {"intermediate": found.intermediate} if found.intermediate else {}
    return {name: value for name, value in shape.items() if name in parameters_of(op.cases)}


def is_shaped_by_models(op: Op) -> bool:
    return not _has_own_model(op) and bool(shape_for(op, next(iter(PRESETS))))


def _resolve(model: Any) -> Model | Router:
    if isinstance(model, Model):
        return model
    if isinstance(model, (os.PathLike, Mapping)):
        return read_model(model)
    if not isinstance(model, str):
        raise TypeError(f"model is {type(model).__name__} but must be a name, a path, a config dict or a list of them")
    if model in PRESETS:
        return PRESETS[model]
    if DESCRIPTION.fullmatch(model):
        return router_named(model)
    if model.endswith(".json") or os.path.exists(os.path.expanduser(model)):
        return read_model(model)
    if model.lower() in PRESETS:
        return PRESETS[model.lower()]
    raise unknown_model(model)


def _has_own_model(op: Op) -> bool:
    parameter = inspect.signature(op.inputs).parameters.get("model")
    return "model" in parameters_of(op.cases) and (parameter is None or parameter.annotation != RouterName)

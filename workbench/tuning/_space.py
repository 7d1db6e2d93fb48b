"""The configs of an implementation that a sweep tries."""

import inspect
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

from ..declaring import Case, Config, Impl, distinct

MAX_CONFIGS = 10_000


def check_space_size(impl: Impl) -> None:
    if (size := math.prod(map(len, impl.space.values()))) > MAX_CONFIGS:
        sizes = " x ".join(f"{len(values)} {name}" for name, values in impl.space.items())
        raise ValueError(f"{impl.name} has {size:,} configs ({sizes}), but a sweep takes at most {MAX_CONFIGS:,}")


def configs(impl: Impl, case: Case, incumbent: Config, where: Callable[..., Any] | None) -> list[Config]:
    """List the incumbent, regardless of constraints, then the rest shuffled, so that a budget samples them evenly."""
    axes = [values.tolist() if hasattr(values, "tolist") else values for values in impl.space.values()]
    every = [incumbent | dict(zip(impl.space, row, strict=True)) for row in itertools.product(*axes)]
    constraints = [constraint for constraint in (impl.where, where) if constraint is not None]
    allowed = [config for config in every if all(_holds(c, case | config) for c in constraints)]
    random.Random(0).shuffle(allowed)
    return distinct([incumbent, *allowed])


def _holds(constraint: Callable[..., Any], values: dict[str, Any]) -> bool:
    parameters = inspect.signature(constraint).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return bool(constraint(**values))
    for parameter in parameters:
        if parameter.name not in values and parameter.default is parameter.empty:
            raise ValueError(f"where takes {parameter.name}, which is not one of: {', '.join(values)}")
    return bool(constraint(**{p.name: values[p.name] for p in parameters if p.name in values}))

"""The configs of an implementation that a sweep tries."""

import inspect
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

from ..declaring import Case, Config, Impl, distinct

MAX_CONFIGS = 10_000


def _axes(impl: Impl) -> tuple[list[Config], dict[str, list[Any]]]:
    """The listed configs that the space still holds, and the parameters whose values multiply them.

    A keyword that narrows a listed parameter selects from the list. One with other values replaces that parameter.
    """
    space = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in impl.space.items()}
    listed = {name for name in space if impl.configs and all(_is_listed(impl, name, value) for value in space[name])}
    kept = [config for config in impl.configs if all(config[name] in space[name] for name in listed & config.keys())]
    return kept if impl.configs else [{}], {name: values for name, values in space.items() if name not in listed}


def _is_listed(impl: Impl, name: str, value: Any) -> bool:
    return any(name in config and config[name] == value for config in impl.configs)


def check_space_size(impl: Impl) -> None:
    listed, axes = _axes(impl)
    if (size := len(listed) * math.prod(map(len, axes.values()))) > MAX_CONFIGS:
        sizes = [f"{len(listed)} listed"] * bool(impl.configs) + [f"{len(v)} {name}" for name, v in axes.items()]
        limit = f"a sweep takes at most {MAX_CONFIGS:,}"
        raise ValueError(f"{impl.name} has {size:,} configs ({' x '.join(sizes)}), but {limit}")


def configs(impl: Impl, case: Case, incumbent: Config, where: Callable[..., Any] | None) -> list[Config]:
    """List the incumbent, regardless of constraints, then the rest shuffled, so that a budget samples them evenly."""
    listed, axes = _axes(impl)
    # What a listed config leaves out keeps its default, not the value that was tuned for another config.
    start = incumbent | impl.defaults if impl.configs else incumbent
    every = [
        start | each | dict(zip(axes, row, strict=True)) for each in listed for row in itertools.product(*axes.values())
    ]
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

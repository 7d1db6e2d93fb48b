"""The configs of an implementation that a sweep tries."""

import functools
import inspect
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable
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


def space_size(impl: Impl) -> int:
    """The number of configs, before any constraint."""
    listed, axes = _axes(impl)
    return len(listed) * math.prod(map(len, axes.values()))


def check_space_size(impl: Impl, search: str = "exhaustive") -> None:
    listed, axes = _axes(impl)
    for name, values in axes.items():
        if search == "local" and len(values) > MAX_CONFIGS:
            raise ValueError(f"{name} has {len(values):,} values, but a sweep takes at most {MAX_CONFIGS:,}")
    if search != "local" and (size := space_size(impl)) > MAX_CONFIGS:
        sizes = [f"{len(listed)} listed"] * bool(impl.configs) + [f"{len(v)} {name}" for name, v in axes.items()]
        limit = f'a sweep takes at most {MAX_CONFIGS:,}. Pass search="local" to try only the promising ones'
        raise ValueError(f"{impl.name} has {size:,} configs ({' x '.join(sizes)}), but {limit}")


class Space:
    """An implementation's configs on one case. A config takes one choice from each of the `axes`.

    The first axis holds the listed configs, and each of the others holds the values of one parameter.
    """

    def __init__(self, impl: Impl, case: Case, incumbent: Config, where: Callable[..., Any] | None) -> None:
        listed, values = _axes(impl)
        self.incumbent, self.defaults, self._case = incumbent, incumbent | impl.defaults, case
        self.axes = [listed, *([{name: value} for value in axis] for name, axis in values.items())]
        # What a listed config leaves out keeps its default, not the value that was tuned for another config.
        self._start = self.defaults if impl.configs else incumbent
        self._constraints = [constraint for constraint in (impl.where, where) if constraint is not None]

    def config(self, choices: Iterable[Config]) -> Config:
        return functools.reduce(operator.or_, choices, self._start)

    def allows(self, config: Config) -> bool:
        return all(_holds(constraint, self._case | config) for constraint in self._constraints)

    def every_config(self) -> list[Config]:
        """The incumbent, regardless of constraints, then the rest shuffled, so that a budget samples them evenly."""
        allowed = list(filter(self.allows, map(self.config, itertools.product(*self.axes))))
        random.Random(0).shuffle(allowed)
        return distinct([self.incumbent, *allowed])


def _holds(constraint: Callable[..., Any], values: dict[str, Any]) -> bool:
    parameters = inspect.signature(constraint).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return bool(constraint(**values))
    for parameter in parameters:
        if parameter.name not in values and parameter.default is parameter.empty:
            raise ValueError(f"where takes {parameter.name}, which is not one of: {', '.join(values)}")
    return bool(constraint(**{p.name: values[p.name] for p in parameters if p.name in values}))

"""Describe the configs of `triton.autotune` kernels as a launcher's own, and make those kernels run a given one."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

from serving_kernels.tooling import Autotuned, autotuning

from ._cases import Config, distinct

_OPTIONS = {"num_warps": None, "num_stages": None, "num_ctas": 1, "maxnreg": None}  # and the values not worth showing


def _prefixes(launches: Sequence[Autotuned]) -> dict[str, str]:
    """If a launcher has several autotuned kernels, each one's parameters start with its name."""
    kernels = dict.fromkeys(launch.kernel for launch in launches)
    return {kernel: f"{kernel}_" if len(kernels) > 1 else "" for kernel in kernels}


def _as_dict(config: Any, prefix: str) -> Config:
    options = {name: value for name, usual in _OPTIONS.items() if (value := getattr(config, name)) != usual}
    return {prefix + name: value for name, value in (config.kwargs | options).items()}


def chosen_config(launches: Sequence[Autotuned]) -> Config:
    prefixes = _prefixes(launches)
    parts = [_as_dict(launch.chosen, prefixes[launch.kernel]) for launch in launches if launch.chosen is not None]
    return {name: value for part in parts for name, value in part.items()}


def all_configs(launches: Sequence[Autotuned]) -> tuple[list[Config], dict[str, str]]:
    """Each config of each kernel by itself, and the prefix of each kernel's parameters."""
    prefixes = _prefixes(launches)
    return distinct(_as_dict(c, prefixes[launch.kernel]) for launch in launches for c in launch.configs), prefixes


def running_with(config: Config, prefixes: dict[str, str]) -> contextlib.AbstractContextManager[Any]:
    """Make the kernels that `config` names run with it. What it leaves out is taken from their nearest own config."""

    def choose(kernel: str, allowed: list[Any]) -> Any:
        if (prefix := prefixes.get(kernel)) is None:
            return None
        names = {*_OPTIONS, *(name for each in allowed for name in each.kwargs)}
        wanted = {name: config[prefix + name] for name in names if prefix + name in config}
        if not wanted:
            return None
        nearest = max(allowed, key=lambda each: sum(_as_dict(each, "").get(k) == v for k, v in wanted.items()))
        chosen = copy.copy(nearest)  # which keeps its pre-hook
        chosen.kwargs = nearest.kwargs | {name: value for name, value in wanted.items() if name not in _OPTIONS}
        vars(chosen).update({name: value for name, value in wanted.items() if name in _OPTIONS})
        return chosen

    return autotuning(choose)


def preferring(chosen: Config) -> contextlib.AbstractContextManager[list[Autotuned]]:
    """Make each kernel run the config of its own that `chosen_config` described in `chosen`, if it has one."""

    def choose(kernel: str, allowed: list[Any]) -> Any:
        matches = (c for prefix in (f"{kernel}_", "") for c in allowed if _as_dict(c, prefix).items() <= chosen.items())
        return next(matches, None)

    return autotuning(choose)

"""See, and override, the configs that `triton.autotune` kernels run with."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from triton.runtime.autotuner import Autotuner

# Takes a kernel's name and its `triton.Config`s after pruning. Returns the one to run, or None to leave the choice.
Chooser = Callable[[str, list[Any]], Any]


@dataclass
class Autotuned:
    """One launch of an autotuned kernel: the configs that it could have run with, and the one that it did."""

    kernel: str
    configs: list[Any]
    chosen: Any = None


watchers: ContextVar[tuple[tuple[Chooser | None, list[Autotuned]], ...]] = ContextVar("watchers", default=())
original_run = Autotuner.run


def run_autotuned(tuner: Any, args: tuple, kwargs: dict[str, Any], can_time: bool) -> Any:
    """If nobody chooses and the configs cannot be timed, the first one that pruning leaves is run."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    launch = Autotuned(
        tuner.base_fn.__name__, list(tuner.prune_configs(kwargs) if tuner.configs[1:] else tuner.configs)
    )
    for choose, log in reversed(watchers.get()):
        log.append(launch)
        if launch.chosen is None and choose and (chosen := choose(launch.kernel, launch.configs)) is not None:
            launch.chosen, launch.configs = chosen, [chosen]
    if launch.chosen is None and can_time:
        result = original_run(tuner, *args, **kwargs)
        launch.chosen = tuner.best_config
        return result
    launch.chosen = launch.chosen or launch.configs[0]
    # With a single config Triton times nothing, and runs it with its hook as it runs any tuned call.
    single = copy.copy(tuner)
    single.configs = [launch.chosen]
    return original_run(single, *args, **kwargs)

"""Run a launcher with each config that its `triton.autotune` kernels could choose."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from serving_kernels.runtime import Compiled
from serving_kernels.tooling import Autotuned, autotuning

from ..declaring import Config, TooLarge, chosen_config
from ._limits import CANNOT_LAUNCH


class AutotunedRuns:
    """In round n, each autotuned kernel runs its n-th config, or its last if it has fewer.

    `compile_it` compiles the launcher without running it, and raises if a GPU could not launch the result.
    """

    def __init__(self, compile_it: Callable[[], list[Compiled]]) -> None:
        self._compile = compile_it
        self._launches: list[Autotuned] = []
        self._allowed: list[list[Any]] = []  # the configs that each of those launches could have run with
        self._counts: dict[str, int] = {}
        self._first: int | None = None  # the round that stands for the autotuner's choice, without a GPU
        self._seen: list[Any] = []

    @property
    def config(self) -> Config:
        """What the kernels ran with in the latest round."""
        return chosen_config(self._launches)

    @contextlib.contextmanager
    def _round(self, number: int | None) -> Iterator[None]:
        def choose(kernel: str, configs: list[Any]) -> Any:
            self._allowed.append(configs)
            self._counts[kernel] = max(len(configs), self._counts.get(kernel, 0))
            return None if number is None else configs[min(number, len(configs) - 1)]

        self._allowed = []
        with autotuning(choose) as self._launches:
            yield

    def _attempt(self, number: int | None, run: Callable[[], object]) -> bool:
        """False if the round's config cannot launch on a GPU, in which case the autotuner would pass over it."""
        try:
            with self._round(number):
                run()
        except TooLarge:
            raise
        except Exception as error:
            if number is None or max(self._counts.values(), default=1) == 1 or not self._cannot_launch(number, error):
                raise
            return False
        return True

    def _cannot_launch(self, number: int, error: Exception) -> bool:
        if torch.cuda.is_available() or isinstance(error, CANNOT_LAUNCH):
            return isinstance(error, CANNOT_LAUNCH)
        try:
            with self._round(number):
                self._compile()
        except Exception as refusal:
            return isinstance(refusal, CANNOT_LAUNCH)
        return False

    def _first_to_launch(self, run: Callable[[], object]) -> int:
        for number in itertools.count():
            if self._attempt(number, run):
                return number
            if number + 1 >= max(self._counts.values()):
                break
        with self._round(0):
            self._compile()  # none can launch, and this says why
        return 0

    def as_the_autotuner_chooses(self, run: Callable[[], object]) -> None:
        if torch.cuda.is_available():
            self._attempt(None, run)
        else:
            self._first = self._first_to_launch(run)
        self._seen.append(self._distinguishing([launch.chosen for launch in self._launches]))

    def same_choice(self) -> contextlib.AbstractContextManager[None]:
        return self._round(self._first)

    def first_that_fits(self) -> list[Compiled]:
        results: list[list[Compiled]] = [[]]
        self._first_to_launch(lambda: results.append(self._compile()))
        return results[-1]

    def with_other_configs(self, run: Callable[[], object]) -> list[str]:
        """Returns notes for the report."""
        allowed, rounds, unlaunchable = self._allowed, max(self._counts.values(), default=1), 0
        for number in range(rounds if rounds > 1 else 0):
            configs = self._distinguishing([each[min(number, len(each) - 1)] for each in allowed])
            if configs not in self._seen:
                if self._attempt(number, run):
                    self._seen.append(configs)
                else:
                    unlaunchable += 1
        note = f"Each of its {rounds} autotune configs was checked"
        if unlaunchable:
            note += f", except for {unlaunchable} that cannot launch"
        if len(self._seen) + unlaunchable < rounds and not torch.cuda.is_available():
            note += f" (as {len(self._seen)}, since the interpreter ignores num_warps and num_stages)"
        return [f"{note}."] * (rounds > 1)

    @staticmethod
    def _distinguishing(configs: list[Any]) -> list[Any]:
        """The interpreter has neither warps nor pipeline stages, so configs that differ only in those are one to it."""
        return [c.all_kwargs() if torch.cuda.is_available() else (c.kwargs, c.pre_hook) for c in configs]

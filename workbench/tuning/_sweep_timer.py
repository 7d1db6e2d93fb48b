"""The worker's side of a sweep: judge and time one config at a time."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from serving_kernels import runtime

from ..common import Sampler, interleaved
from ..declaring import Case, Config, Impl, plain
from ..timing import GraphTimer, Timer

# Takes a call without arguments and its config, and returns microseconds.
CustomTimer = Callable[[Callable[[], object], Config], float]

# A config this much slower than the best so far, in its best of three samples, is sampled no more.
_CLEAR_LOSER = 1.15


class SweepTimer(Timer):
    def __init__(self, impls: Sequence[Impl], cache: str, custom: CustomTimer | None) -> None:
        super().__init__(impls)
        self._cache, self._custom = cache, custom
        self._rig: GraphTimer | None = None
        self._anchor: Sampler | None = None

    def card_id(self) -> str | None:
        return str(torch.cuda.get_device_properties().uuid) if torch.cuda.is_available() else None

    def table_case(self, case: Case) -> Case:
        return plain(self.op.table_case(**self.inputs(case)) if self.op.table_case else case)

    def forget(self) -> None:
        self._rig = self._anchor = None
        super().forget()

    def prepare_timing(self, case: Case) -> None:
        self.prepare(case)
        if self._rig is None and self._custom is None:
            self._rig = self.rig(case, self._cache)

    def _sampler(self, name: str, case: Case, config: Config) -> Sampler:
        launch, config = self.launcher(name, case, config)
        if (custom := self._custom) is None:
            assert self._rig is not None
            return self._rig.sampler(launch)
        run = functools.partial(launch, **self.inputs(case))

        def sample() -> float:
            with runtime.interpret():
                return float(custom(run, config))

        return sample

    def drop_anchor(self) -> None:
        self._anchor = None

    def time_anchor(self, name: str, case: Case, config: Config) -> float:
        """The same config all through a search, so its graph is kept."""
        if self._anchor is None:
            self._anchor = self._sampler(name, case, config)
        return statistics.median(self._anchor() for _ in range(3))

    def screen(self, name: str, case: Case, config: Config, best_us: float) -> tuple[str, float]:
        """A rough time, and whether the config was "dropped" early or "timed"."""
        sample = self._sampler(name, case, config)
        # The first three replays warm the clocks and the instruction cache.
        if (quick := min([sample() for _ in range(6)][3:])) > _CLEAR_LOSER * best_us:
            return "dropped", round(quick, 4)
        return "timed", round(statistics.median(sample() for _ in range(5)), 4)

    def confirm(self, finalists: list[tuple[str, Config]], case: Case, rounds: int) -> list[list[float]]:
        samplers = [self._sampler(name, case, config) for name, config in finalists]
        samples = interleaved(samplers, rounds + 4)
        return [taken[4:] for taken in samples]

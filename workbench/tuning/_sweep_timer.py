"""The worker's side of a sweep: check and time one config at a time."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

from serving_kernels import runtime

from ..common import Sampler, interleaved
from ..declaring import Case, Config, Impl, plain
from ..recorded_calls import declared_case
from ..timing import GraphTimer, Timer

# Takes a call without arguments and its config, and returns microseconds.
CustomTimer = Callable[[Callable[[], object], Config], float]

# A config is dropped if the best of its three samples is this much slower than the best config so far.
_DROP_RATIO = 1.15


class SweepTimer(Timer):
    def __init__(self, impls: Sequence[Impl], cache: str, custom: CustomTimer | None, chain: bool) -> None:
        super().__init__(impls)
        self._cache, self._custom, self._chain = cache, custom, chain
        self._graph_timer: GraphTimer | None = None
        self._reference: Sampler | None = None

    def gpu_id(self) -> str | None:
        return str(torch.cuda.get_device_properties().uuid) if torch.cuda.is_available() else None

    def describe(self, case: Case) -> tuple[dict[str, Config], Case]:
        """Return each implementation's incumbent, and the fields by which a tuned table looks the case up."""
        inputs = self.inputs(case)
        table_case = self.op.table_case(**inputs) if self.op.table_case else declared_case(self.op, case)
        return {name: impl._incumbent(inputs) for name, impl in self.impls.items()}, plain(table_case)

    def release_case(self) -> None:
        self._graph_timer = self._reference = None
        super().release_case()

    def prepare_timing(self, case: Case) -> None:
        self.prepare(case)
        if self._graph_timer is None and self._custom is None:
            graph_timer = self.graph_timer(case, self._cache)
            if self._chain:
                graph_timer.prepare_chain()
            self._graph_timer = graph_timer

    def _sampler(self, name: str, case: Case, config: Config) -> Sampler:
        launch, config = self.launcher(name, case, config)
        if (custom := self._custom) is None:
            self.prepare_timing(case)
            assert self._graph_timer is not None
            free, total = torch.cuda.mem_get_info()
            if free < total / 2:  # the memory of earlier trials' graphs cannot be freed during a capture
                torch.cuda.empty_cache()
            return self._graph_timer.chain_sampler(launch) if self._chain else self._graph_timer.sampler(launch)
        run = functools.partial(launch, **self.inputs(case))

        def sample() -> float:
            with runtime.interpret():
                return float(custom(run, config))

        return sample

    def drop_reference(self) -> None:
        self._reference = None

    def time_reference(self, name: str, case: Case, config: Config) -> float:
        """Time the reference config. It stays the same throughout a search, so its graph is kept."""
        if self._reference is None:
            self._reference = self._sampler(name, case, config)
        return statistics.median(self._reference() for _ in range(3))

    def rough_time(self, name: str, case: Case, config: Config, best_us: float) -> tuple[str, float]:
        """Return "timed", or "dropped" if sampling ended early, and a rough time."""
        sample = self._sampler(name, case, config)
        # The first three replays warm the clocks and the instruction cache.
        if (quick := min([sample() for _ in range(6)][3:])) > _DROP_RATIO * best_us:
            return "dropped", round(quick, 4)
        return "timed", round(statistics.median(sample() for _ in range(5)), 4)

    def remeasure(self, shortlist: list[tuple[str, Config]], case: Case, rounds: int) -> list[list[float]]:
        samplers = [self._sampler(name, case, config) for name, config in shortlist]
        samples = interleaved(samplers, rounds + 4)
        return [taken[4:] for taken in samples]

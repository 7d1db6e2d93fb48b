"""Sample several timings in interleaved rounds, and compute their ratios with bootstrap confidence intervals."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# Takes one sample and returns it, in microseconds per call.
Sampler = Callable[[], float]

# Times within this factor of each other count as the same.
TIE_RATIO = 1.02


@dataclass(frozen=True)
class Ratio:
    """A baseline's time divided by a candidate's, so above 1 is faster. `low` to `high` is its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """Whether the candidate is "faster", "slower" or the "same" within 2%, or "unresolved" because of noise."""
        if self.low >= 1 / TIE_RATIO and self.high <= TIE_RATIO:
            return "same"
        if self.value > TIE_RATIO and self.low > 1:
            return "faster"
        if self.value < 1 / TIE_RATIO and self.high < 1:
            return "slower"
        return "unresolved"

    def _columns(self, is_baseline: bool = False) -> dict[str, float | str]:
        verdict = "baseline" if is_baseline else self.verdict
        return {"ratio": self.value, "low": self.low, "high": self.high, "verdict": verdict}


def interleaved(samplers: Sequence[Sampler], rounds: int) -> list[list[float]]:
    """Call every sampler once per round, in a new order each time. Two warm-up rounds come first and are dropped."""
    samples: list[list[float]] = [[] for _ in samplers]
    order, shuffler = list(range(len(samplers))), random.Random(0)
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for index in order:
            samples[index].append(round(samplers[index](), 4))
    return [taken[2:] for taken in samples]


def paired_ratio(baseline: Sequence[float], candidate: Sequence[float]) -> Ratio:
    """The ratio of samples that were taken in the same rounds, so that drift cancels."""
    return _bootstrap((np.divide(baseline, candidate),), np.median)


def unpaired_ratio(baseline: Sequence[float], candidate: Sequence[float]) -> Ratio:
    def ratio(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.median(first, axis) / np.median(second, axis)

    return _bootstrap((np.asarray(baseline), np.asarray(candidate)), ratio)


def _bootstrap(samples: tuple[np.ndarray, ...], statistic: Callable[..., np.ndarray]) -> Ratio:
    # We avoid scipy.stats.bootstrap, because importing it takes longer than a whole small benchmark.
    rng = np.random.default_rng(0)
    resampled = statistic(*(rng.choice(sample, (2000, len(sample))) for sample in samples), axis=-1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Ratio(float(statistic(*samples)), float(low), float(high))

"""Take samples of competing times in turn, and give their ratios with bootstrap intervals."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# Gives one sample, in microseconds a call.
Sampler = Callable[[], float]

# Times within this factor are the same.
SAME = 1.02


@dataclass(frozen=True)
class Ratio:
    """A baseline's time over a candidate's, so above 1 is faster. `low` and `high` bound it at 95%."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low >= 1 / SAME and self.high <= SAME:
            return "same"
        if self.value > SAME and self.low > 1:
            return "faster"
        if self.value < 1 / SAME and self.high < 1:
            return "slower"
        return "unresolved"


def interleaved(samplers: Sequence[Sampler], rounds: int) -> list[list[float]]:
    """Each round samples every candidate once, in a fresh order. The first two rounds are not kept."""
    samples: list[list[float]] = [[] for _ in samplers]
    order, shuffler = list(range(len(samplers))), random.Random(0)
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for index in order:
            samples[index].append(round(samplers[index](), 4))
    return [taken[2:] for taken in samples]


def paired_ratio(baseline: Sequence[float], candidate: Sequence[float]) -> Ratio:
    """For samples taken in the same rounds, so that drift cancels."""
    return _bootstrap((np.divide(baseline, candidate),), np.median)


def unpaired_ratio(baseline: Sequence[float], candidate: Sequence[float]) -> Ratio:
    def ratio(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.median(first, axis) / np.median(second, axis)

    return _bootstrap((np.asarray(baseline), np.asarray(candidate)), ratio)


def _bootstrap(samples: tuple[np.ndarray, ...], statistic: Callable[..., np.ndarray]) -> Ratio:
    # Not scipy.stats.bootstrap: importing it takes longer than a whole small benchmark.
    rng = np.random.default_rng(0)
    resampled = statistic(*(rng.choice(sample, (2000, len(sample))) for sample in samples), axis=-1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Ratio(float(statistic(*samples)), float(low), float(high))

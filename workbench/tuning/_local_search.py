"""Choose which configs to try next, in a space that is too large to try whole.

Each batch comes from the configs that differ from one of the best so far in a parameter or two. A Gaussian process,
fitted to the times so far, picks those that are predicted to be fast or about which little is known.
"""

import itertools
import math
import numbers
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..declaring import Config, plain
from ._space import Space

Point = tuple[int, ...]  # the index of a choice on each axis of the space

_MAX_BATCH = 16  # enough to keep the cores busy compiling
_MIN_GAIN = 1.01  # less than this is noise, and does not prolong the search
_PATIENCE = 2  # batches without a gain
_CENTRES = 3  # how many of the best configs to look around
_RANDOM_MOVES = 300
# All that the model needs to know about a slower config, or a rejected one, is that it is bad.
_MAX_SLOWDOWN = 2.0
_NOISE = 0.02  # the variance of a measurement, relative to that of all the times
_OPTIMISM = 2.0  # standard deviations to take off a predicted time


class LocalSearch:
    """`add` each result, in the order of measuring, and ask for the `next_batch` until it is empty.

    The batches depend only on the results, so a search that is given its stored results goes on where it stopped.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._times: dict[Point, float] = {}
        self._axes = [_Axis(axis, space.config([])) for axis in space.axes]
        self._batch_size = min(_MAX_BATCH, max(4, 2 * sum(len(axis) > 1 for axis in space.axes)))
        self._best, self._best_us, self._tried_since_gain = self._point(space.incumbent), math.inf, 0

    def nearest(self, config: Config) -> Config | None:
        """The config in the space that is most like this one, or None if a constraint forbids it."""
        found = self._config(self._point(config))
        return found if self._space.allows(found) else None

    def add(self, config: Config, us: float | None) -> None:
        """`us` is None for a config that has no time."""
        us = us if us is not None and 0 < us < math.inf else math.inf
        if self._config(point := self._point(config)) == config:  # the incumbent need not be in the space
            self._times[point] = us
            self._tried_since_gain += 1
            if us * _MIN_GAIN < self._best_us:
                self._best, self._best_us, self._tried_since_gain = point, us, 0

    def next_batch(self) -> list[Config]:
        """The best config's neighbours come first, since a table's incumbent is often one step from the fastest.

        Once the model's choices stop gaining, the search tries the last of those neighbours, and then ends.
        """
        neighbours = self._untried(self._moves(self._best, adjacent_only=True))
        if len(neighbours) > self._batch_size / 2:
            points = neighbours
        elif self._tried_since_gain < _PATIENCE * self._batch_size:
            ranked = sorted(self._times, key=self._times.__getitem__)
            points = self._untried(self._around(ranked[:_CENTRES] or [self._best]))
        else:
            points = neighbours or self._untried(self._diagonals(self._best))
        return [self._config(point) for point in self._most_promising(points)]

    def _config(self, point: Point) -> Config:
        return self._space.config(axis[index] for axis, index in zip(self._space.axes, point, strict=True))

    def _point(self, config: Config) -> Point:
        return tuple(axis.nearest(plain(config)) for axis in self._axes)

    def _untried(self, points: Iterable[Point]) -> list[Point]:
        return [p for p in dict.fromkeys(points) if p not in self._times and self._space.allows(self._config(p))]

    def _moves(self, point: Point, adjacent_only: bool = False) -> list[Point]:
        """The points that differ from this one on a single axis. On a long axis, the distant ones are thinned out."""
        moves = []
        for position, (axis, index) in enumerate(zip(self._axes, point, strict=True)):
            away = axis.distances([index], range(axis.size))[0]
            others = [int(other) for other in np.argsort(away, kind="stable") if other != index]
            if adjacent_only:
                others = [other for other in others if away[other] <= 1.01 * away[others[0]]][:_MAX_BATCH]
            else:
                others = others[:_MAX_BATCH] + others[_MAX_BATCH :: len(others) // _MAX_BATCH + 1]
            moves += [(*point[:position], other, *point[position + 1 :]) for other in others]
        return moves

    def _diagonals(self, point: Point) -> Iterator[Point]:
        """One step the same way on two axes. Some parameters gain only together, such as a tile and its warps."""
        steps = np.subtract(self._moves(point, adjacent_only=True) or [point], point)
        for first, second in itertools.combinations(steps, 2):
            if first.sum() * second.sum() > 0 and not first @ second:
                yield tuple((point + first + second).tolist())

    def _around(self, centres: list[Point]) -> Iterator[Point]:
        draw, sizes = random.Random(len(self._times)), [len(axis) for axis in self._space.axes]
        free = [axis for axis, size in enumerate(sizes) if size > 1]
        yield from centres
        yield from itertools.chain.from_iterable(map(self._moves, centres))
        yield from self._diagonals(centres[0])
        for _ in range(_RANDOM_MOVES):
            for count in (2, 3, len(free)):
                point = list(draw.choice(centres))
                for axis in draw.sample(free, min(count, len(free))):
                    point[axis] = draw.randrange(sizes[axis])
                yield tuple(point)
            yield tuple(draw.choice(choices) for choices in zip(*centres, strict=True))

    def _most_promising(self, points: list[Point]) -> list[Point]:
        if len(points) <= self._batch_size:
            return points
        tried, times = list(self._times), np.array(list(self._times.values()))
        means, explained = np.zeros(len(points)), np.zeros((0, len(points)))
        if np.isfinite(times).any():
            slowdowns = np.log(np.minimum(times / times.min(), _MAX_SLOWDOWN))
            scores = (slowdowns - slowdowns.mean()) / (slowdowns.std() or 1)
            factor = np.linalg.cholesky(self._covariance(tried, tried) + _NOISE * np.eye(len(tried)))
            explained = np.linalg.solve(factor, self._covariance(tried, points))
            means = np.linalg.solve(factor, scores) @ explained
        chosen: list[int] = []
        for _ in range(self._batch_size):
            variances = (1 - (explained**2).sum(0)).clip(0)
            hopes = means - _OPTIMISM * np.sqrt(variances)
            hopes[chosen] = math.inf
            chosen.append(best := int(hopes.argmin()))
            # Its time will also tell about the configs like it, so those become less worth trying.
            shared = self._covariance([points[best]], points)[0] - explained[:, best] @ explained
            explained = np.vstack([explained, shared / np.sqrt(variances[best] + _NOISE)])
        return [points[index] for index in chosen]

    def _covariance(self, first: list[Point], second: list[Point]) -> np.ndarray:
        """Half of a time is put down to each parameter by itself, and half to their combination."""
        axes = zip(self._axes, zip(*first, strict=True), zip(*second, strict=True), strict=True)
        apart = np.array([axis.distances(a, b) for axis, a, b in axes if axis.size > 1])
        return (np.exp(-apart / 2).mean(0) + np.exp(-apart.sum(0) / (1 + len(apart)))) / 2


def gap(first: Any, second: Any) -> float:
    """How much two values of a parameter differ: in doublings for sizes, and by more than any of those otherwise."""
    if first == second:
        return 0.0
    if _is_number(first) and _is_number(second):
        return abs(math.asinh(first) - math.asinh(second)) / math.log(2)
    return 100.0


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class _Axis:
    """The choices on one axis of a space, and how many steps apart they are."""

    def __init__(self, choices: list[Config], start: Config) -> None:
        names = sorted(set().union(*choices))
        self.size = len(choices)
        self._choices = [plain({name: (start | choice).get(name) for name in names}) for choice in choices]
        self._ranks: list[tuple[np.ndarray, bool]] = []
        for name in names:
            values = [choice[name] for choice in self._choices]
            is_ordered = all(map(_is_number, values))
            levels, ranks = np.unique(values if is_ordered else list(map(repr, values)), return_inverse=True)
            # However finely a range is divided, its ends are at most eight steps apart.
            self._ranks.append((ranks / max(1, len(levels) / 8), is_ordered))

    def nearest(self, config: Config) -> int:
        gaps = [sum(gap(value, config.get(name)) for name, value in choice.items()) for choice in self._choices]
        return int(np.argmin(gaps))

    def distances(self, first: Sequence[int], second: Sequence[int]) -> np.ndarray:
        """Numbers are in order, and any two other values are one step apart."""
        total = np.zeros((len(first), len(second)))
        for ranks, is_ordered in self._ranks:
            apart = np.abs(np.subtract.outer(ranks[list(first)], ranks[list(second)]))
            total += apart if is_ordered else apart > 0
        return total

"""Statistical tests that repeated draws follow their distributions, and that rows draw independently.

Every p-value is exact or errs on the high side, and is multiplied by the number of comparisons that it is the smallest
of (Bonferroni's correction). So the rate of false alarms holds for any number of rows, outcomes and draws.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

FALSE_ALARM_RATE = 1e-6

Finding = tuple[float, str]  # a corrected p-value, and what is wrong if that is too small


def implausibility(name: str, draws: torch.Tensor, probabilities: torch.Tensor) -> str | None:
    """Say why `draws` [rows, calls] cannot come from `probabilities` [rows, outcomes], or return None.

    Every draw must be in its row's support.
    """
    rows = ((probabilities > 0).sum(1) > 1).nonzero()[:, 0]  # the others have nothing to choose
    if not len(rows):
        return None
    labels = [f"{name}[{row}]" for row in rows.tolist()]
    findings = list(_findings(labels, draws[rows], probabilities[rows]))
    return next((problem for p_value, problem in findings if p_value * len(findings) < FALSE_ALARM_RATE), None)


def _findings(labels: list[str], draws: torch.Tensor, probabilities: torch.Tensor) -> Iterator[Finding]:
    """The most specific come first, since one fault can fail several tests."""
    likeliest_first = probabilities.argsort(dim=1, descending=True, stable=True)
    quantiles = {
        "low ids or high ones": _quantiles(draws, probabilities),
        "likely outcomes or unlikely ones": _quantiles(
            likeliest_first.argsort(1).gather(1, draws), probabilities.gather(1, likeliest_first)
        ),
    }
    yield _counts(labels, draws, probabilities)
    for kinds, values in quantiles.items():
        p_value, row = _least_uniform(values)
        yield p_value, f"{labels[row]} favours {kinds} over {draws.shape[1]} draws"
    if len(draws) > 1:
        p_value, problem = min(_coincidences(draws, probabilities, gap) for gap in _gaps(len(draws)))
        yield p_value * len(_gaps(len(draws))), problem
        yield from map(_dependence, quantiles.values())
        for kinds, values in quantiles.items():
            yield _least_uniform(values.reshape(1, -1))[0], f"its {values.size} draws together favour {kinds}"


def _stats() -> Any:
    from scipy import stats  # takes a second to import

    return stats


def _quantiles(draws: torch.Tensor, probabilities: torch.Tensor) -> np.ndarray:
    """A random point of each draw's step in its cumulative distribution. For right draws these are uniform on 0..1."""
    ends, steps = (each.gather(1, draws).cpu().numpy() for each in (probabilities.cumsum(1), probabilities))
    return ends - steps * np.random.default_rng(0).random(ends.shape)


def _least_uniform(samples: np.ndarray) -> tuple[float, int]:
    """The corrected p-value and the index of the row that does worst in the Kolmogorov-Smirnov test."""
    size = samples.shape[1]
    excess = np.sort(samples) - np.arange(size) / size
    distances = np.maximum(excess, 1 / size - excess).max(1)
    return _stats().kstwo.sf(distances.max(), size) * len(samples), int(distances.argmax())


def _counts(labels: list[str], draws: torch.Tensor, probabilities: torch.Tensor) -> Finding:
    """A binomial test of each outcome's count, which finds one that is left out or has the wrong weight."""
    calls, binomial = draws.shape[1], _stats().binom
    counts = torch.zeros_like(probabilities).scatter_add_(1, draws, probabilities.new_ones(draws.shape))
    is_telling = (counts > 0) | (probabilities * calls > 1)  # it is no surprise that one of the rest was never drawn
    seen, chances = (each[is_telling].cpu().numpy() for each in (counts, probabilities))
    p_values = 2 * np.minimum(binomial.cdf(seen, calls, chances), binomial.sf(seen - 1, calls, chances))
    row, outcome = is_telling.nonzero()[worst := int(p_values.argmin())].tolist()
    return (
        p_values[worst] * int(probabilities.count_nonzero()),
        f"{labels[row]} was {outcome} in {seen[worst]:.0f} of {calls} draws, "
        f"but should be in about {chances[worst] * calls:.3g}",
    )


def _gaps(rows: int) -> list[int]:
    return [2**power for power in range((rows - 1).bit_length())]


def _rows_at(gap: int) -> str:
    return "neighbouring rows" if gap == 1 else f"rows that are {gap} apart"


def _coincidences(draws: torch.Tensor, probabilities: torch.Tensor, gap: int) -> Finding:
    """Rows that add the same noise to their scores draw the same outcome too often."""
    first = [row for row in range(len(draws) - gap) if not row & gap]  # so that no row is in two pairs
    second = [row + gap for row in first]
    same = draws[first] == draws[second]
    # Where the pairs' chances differ, the binomial of their mean has the heavier tail (Hoeffding, 1956).
    chance = float((probabilities[first] * probabilities[second]).sum(1).mean())
    count, trials = int(same.sum()), same.numel()
    return (
        _stats().binom.sf(count - 1, trials, chance),
        f"{_rows_at(gap)} drew the same outcome {count} times in {trials}, but should about "
        f"{chance * trials:.3g} times: they may share their random numbers",
    )


def _dependence(quantiles: np.ndarray) -> Finding:
    """Rows that share a random number have close quantiles. For independent rows, the difference mod 1 is uniform."""
    gaps = _gaps(len(quantiles))
    distances = {gap: np.abs(2 * ((quantiles[gap:] - quantiles[:-gap]) % 1) - 1) for gap in gaps}
    p_value, gap = min((_least_uniform(each.reshape(1, -1))[0], gap) for gap, each in distances.items())
    problem = f"the draws of {_rows_at(gap)} depend on each other: they may share their random numbers"
    return p_value * len(gaps), problem

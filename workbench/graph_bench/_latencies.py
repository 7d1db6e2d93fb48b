"""The samples of repeated generations, and the serving figures that follow from them."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..common import Machine, Saved, paired_ratio, perform

if TYPE_CHECKING:
    import pandas as pd

_STATISTICS = ("mean", "median", "p90", "p99")


@dataclass(frozen=True)
class Generations:
    """`counts` holds the requests that got a token at each step, and `waits` each round's microseconds a step."""

    variant: str
    counts: list[int]
    waits: list[list[float]]

    def _samples(self) -> dict[str, np.ndarray]:
        """A row for each round, with a value for each request, or for `itl` for each token but the first."""
        counts, waits = np.array(self.counts), np.array(self.waits) / 1000
        ending = counts - np.append(counts[1:], 0)
        pace = waits[:, 1:].cumsum(1) / np.arange(1, len(counts))
        return {
            "ttft": waits[:, :1].repeat(counts[0], 1),
            "tpot": pace.repeat(ending[1:], 1),
            "itl": waits[:, 1:].repeat(counts[1:], 1),
            "throughput": 1000 * counts.sum() / waits.sum(1, keepdims=True),
        }


@dataclass(frozen=True, repr=False)
class GenerationComparison(Saved):
    """`source` is a hash of the variants. `recorded` marks results from an earlier run on a GPU."""

    name: str
    machine: Machine
    source: str
    timings: list[Generations] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    recorded: bool = False

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        rows, samples = [], {timing.variant: timing._samples() for timing in self.timings}
        for metric, baseline in next(iter(samples.values()), {}).items():
            for position, variant in enumerate(samples):
                values = samples[variant][metric]
                # A round is one sample: its requests share their steps, and so say nothing more.
                first, own = baseline.mean(1), values.mean(1)
                ratio = paired_ratio(own, first) if metric == "throughput" else paired_ratio(first, own)
                figures = map(float, [values.mean(), *np.percentile(values, [50, 90, 99])])
                rows.append({
                    "metric": metric, "variant": variant, **dict(zip(_STATISTICS, figures, strict=True)),
                    "ratio": ratio.value, "low": ratio.low, "high": ratio.high,
                    "verdict": ratio.verdict if position else "baseline",
                })  # fmt: skip
        return rows

    @property
    def frame(self) -> "pd.DataFrame":
        """A row for each variant and metric: `ttft`, `tpot` and `itl` in milliseconds, `throughput` in tokens a second.

        `ratio` is to the first variant, and above 1 is faster.
        """
        import pandas as pd

        return pd.DataFrame(self._rows, columns=["metric", "variant", *_STATISTICS, "ratio", "low", "high", "verdict"])

    def plot(self) -> Any:
        """A plotly figure of each metric's median, with whiskers to the latencies' P99."""
        return perform("plot", self)

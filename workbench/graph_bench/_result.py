"""The results of `compare_graphs` and `compare_generations`: their samples, and the statistics computed from them."""

import functools
import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serving_kernels.graphs import GraphPolicy

from ..common import DataFrame, Machine, Ratio, Savable, data_frame, dispatch, paired_ratio

_STATISTICS = ("mean", "median", "p90", "p99")
_RATIO_COLUMNS = ("ratio", "low", "high", "verdict")


@dataclass(frozen=True)
class StepTiming:
    """The samples of one step with graphs `off` and `on`, in microseconds. The graph pads `tokens` to `size`."""

    phase: str
    tokens: int
    size: int
    off: list[float]
    on: list[float]


@dataclass(frozen=True, repr=False)
class GraphComparison(Savable):
    """The result of `compare_graphs`: the timings of a step with CUDA graphs on and off.

    `source` is a hash of the step and its cases. `recorded` is True for results from an earlier run on a GPU.
    """

    name: str
    machine: Machine
    source: str
    timings: list[StepTiming] = field(default_factory=list)
    recorded: bool = False

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"phase": t.phase, "tokens": t.tokens, "size": t.size}
            | {"off_us": statistics.median(t.off), "on_us": statistics.median(t.on)}
            | paired_ratio(t.off, t.on)._columns()
            for t in self.timings
        ]

    @functools.cached_property
    def _ratios(self) -> dict[str, Ratio]:
        """The ratio for each phase, from each round's geometric mean over the batch sizes."""
        ratios = {}
        for phase in dict.fromkeys(timing.phase for timing in self.timings):
            off, on = np.exp(np.log([(t.off, t.on) for t in self.timings if t.phase == phase]).mean(0))
            ratios[phase] = paired_ratio(off, on)
        return ratios

    @property
    def verdicts(self) -> dict[str, str]:
        """Whether graphs are "faster", "slower", the "same", "unresolved" or "mixed" (by size) in each phase."""
        verdicts = {}
        for phase, ratio in self._ratios.items():
            is_mixed = {"faster", "slower"} <= {row["verdict"] for row in self._rows if row["phase"] == phase}
            verdicts[phase] = "mixed" if is_mixed else ratio.verdict
        return verdicts

    def policy(self) -> GraphPolicy:
        """Make a policy with graphs on where they are faster, off where slower, and otherwise left to the back end."""
        choices = {phase: {"faster": True, "slower": False}.get(verdict) for phase, verdict in self.verdicts.items()}
        return GraphPolicy(choices.get("prefill"), choices.get("decode"))

    @property
    def frame(self) -> DataFrame:
        """A row for each phase and batch size. `ratio` is the time off over the time on, so above 1 favours graphs."""
        return data_frame(self._rows, ["phase", "tokens", "size", "off_us", "on_us", *_RATIO_COLUMNS])

    def plot(self) -> Any:
        """Draw the time of a step against its number of tokens, as a plotly figure."""
        return dispatch("plot", self)


@dataclass(frozen=True)
class Generations:
    """One variant's samples: `counts` has the running requests at each step, `waits` each round's us per step."""

    variant: str
    counts: list[int]
    waits: list[list[float]]

    def _samples(self) -> dict[str, np.ndarray]:
        """Each metric has a row per round, with a value per request or, for `itl`, per token after the first."""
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
class GenerationComparison(Savable):
    """The result of `compare_generations`: the time of every token for each variant.

    `source` is a hash of the variants. `recorded` is True for results from an earlier run on a GPU.
    """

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
                # A round counts as one sample, because its requests share their steps and are not independent.
                first, own = baseline.mean(1), values.mean(1)
                ratio = paired_ratio(own, first) if metric == "throughput" else paired_ratio(first, own)
                numbers = map(float, [values.mean(), *np.percentile(values, [50, 90, 99])])
                summary = dict(zip(_STATISTICS, numbers, strict=True))
                rows.append({"metric": metric, "variant": variant} | summary | ratio._columns(position == 0))
        return rows

    @property
    def frame(self) -> DataFrame:
        """A row for each variant and metric. `ratio` is to the first variant, and above 1 is faster.

        `ttft`, `tpot` and `itl` are in milliseconds, and `throughput` is in tokens per second.
        """
        return data_frame(self._rows, ["metric", "variant", *_STATISTICS, *_RATIO_COLUMNS])

    def plot(self) -> Any:
        """Draw each metric's median as a plotly figure, with whiskers up to the P99 of the latencies."""
        return dispatch("plot", self)

"""The samples of a step with graphs on and off, and what follows from them."""

import functools
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from serving_kernels.graphs import GraphPolicy

from ..common import Machine, Ratio, Saved, paired_ratio, perform

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class StepTiming:
    """`off` and `on` hold microseconds a step, one sample a round. With graphs on, `tokens` were padded to `size`."""

    phase: str
    tokens: int
    size: int
    off: list[float]
    on: list[float]


@dataclass(frozen=True, repr=False)
class GraphComparison(Saved):
    """`source` is a hash of the step and its cases. `recorded` marks results from an earlier run on a GPU."""

    name: str
    machine: Machine
    source: str
    timings: list[StepTiming] = field(default_factory=list)
    recorded: bool = False

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for timing in self.timings:
            ratio = paired_ratio(timing.off, timing.on)
            rows.append({
                "phase": timing.phase, "tokens": timing.tokens, "size": timing.size,
                "off_us": statistics.median(timing.off), "on_us": statistics.median(timing.on),
                "ratio": ratio.value, "low": ratio.low, "high": ratio.high, "verdict": ratio.verdict,
            })  # fmt: skip
        return rows

    @functools.cached_property
    def _ratios(self) -> dict[str, Ratio]:
        """For each phase, of each round's geometric mean over the batch sizes."""
        ratios = {}
        for phase in dict.fromkeys(timing.phase for timing in self.timings):
            off, on = np.exp(np.log([(t.off, t.on) for t in self.timings if t.phase == phase]).mean(0))
            ratios[phase] = paired_ratio(off, on)
        return ratios

    @property
    def verdicts(self) -> dict[str, str]:
        """For each phase, graphs are "faster", "slower", the "same" or "unresolved"; or "mixed", if sizes disagree."""
        verdicts = {}
        for phase, ratio in self._ratios.items():
            is_mixed = {"faster", "slower"} <= {row["verdict"] for row in self._rows if row["phase"] == phase}
            verdicts[phase] = "mixed" if is_mixed else ratio.verdict
        return verdicts

    def policy(self) -> GraphPolicy:
        """On where graphs are faster, and off where they are slower. Any other phase is left to the back end."""
        choices = {phase: {"faster": True, "slower": False}.get(verdict) for phase, verdict in self.verdicts.items()}
        return GraphPolicy(choices.get("prefill"), choices.get("decode"))

    @property
    def frame(self) -> "pd.DataFrame":
        """A row for each phase and batch size. `ratio` is the time off over the time on, so above 1 favours graphs."""
        import pandas as pd

        columns = ["phase", "tokens", "size", "off_us", "on_us", "ratio", "low", "high", "verdict"]
        return pd.DataFrame(self._rows, columns=columns)

    def plot(self) -> Any:
        """A plotly figure of the time of a step against its tokens."""
        return perform("plot", self)

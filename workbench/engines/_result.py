"""The result of `tune_moe`, and its page."""

import shlex
import statistics
from dataclasses import dataclass
from pathlib import Path

from ..common import DataFrame, Displayable, Ratio, data_frame, handles, paired_ratio
from ..declaring import Config
from ..tuning import Sweep
from ..views import Page, Small, count, microseconds, ratio_cells


@dataclass(frozen=True)
class SizeTimes:
    """The samples at one batch size of "after", and of "before" and "defaults" unless those fail their check."""

    tokens: int
    configs: dict[str, Config]
    samples: dict[str, list[float]]

    def us(self, name: str) -> float | None:
        return statistics.median(self.samples[name]) if name in self.samples else None

    def ratio(self, baseline: str) -> Ratio | None:
        return paired_ratio(self.samples[baseline], self.samples["after"]) if baseline in self.samples else None


@dataclass(frozen=True, repr=False)
class MoeTuning(Displayable):
    """The result of `tune_moe`: the `files` that it wrote, and the layer's time with and without them.

    The engine loads them when the environment variable `variable` is set to `folder`. `sweep` has every trial.
    """

    engine: str
    layer: str
    variable: str
    folder: Path
    files: list[Path]
    sweep: Sweep
    notes: list[str]
    seconds: float
    _times: list[SizeTimes]

    def speedup(self, baseline: str = "before") -> float | None:
        """The geometric mean of the gains over what the engine used "before", or over its "defaults"."""
        ratios = [ratio.value for size in self._times if (ratio := size.ratio(baseline))]
        return statistics.geometric_mean(ratios) if ratios else None

    @property
    def frame(self) -> DataFrame:
        """A row for each batch size, with `defaults_us`, `before_us`, `after_us`, and the ratio of the last two."""
        return data_frame(
            {"tokens": size.tokens}
            | {f"{name}_us": size.us(name) for name in ("defaults", "before", "after")}
            | (ratio._columns() if (ratio := size.ratio("before")) else {})
            for size in self._times
        )

    def to_markdown(self) -> str:
        """Return the table of times, its conditions and the variable to set, as Markdown."""
        return f"{_summary(self).markdown()}\n```sh\n{_usage(self)}\n```\n"


@handles("page", MoeTuning)
def page(tuning: MoeTuning) -> Page:
    summary = _summary(tuning)
    return Page(summary.headline, [*summary.blocks, _usage(tuning)])


def _usage(tuning: MoeTuning) -> str:
    written = [f"# Wrote {path}" for path in tuning.files]
    return "\n".join([*written, f"export {tuning.variable}={shlex.quote(str(tuning.folder))}"])


def _summary(tuning: MoeTuning) -> Page:
    gains = [
        f"{gain:.2f}x as fast as {words}"
        for baseline, words in (("before", "before"), ("defaults", "with the engine's defaults"))
        if (gain := tuning.speedup(baseline))
    ]
    answer = f"The layer is {', and '.join(gains)} (the geometric mean over {count(len(tuning._times), 'size')})."
    sweep = tuning.sweep
    tried = sum(trial.status != "not tried" for trial in sweep.trials)
    conditions = (
        f"With {tuning.layer}. Times are for the whole layer, with its tables read by the engine's loader. Timed "
        f"{sweep.method}, on {sweep.machine}. It took {tuning.seconds:.0f} s for {count(tried, 'trial')}, of which "
        f"{sweep.reused} came from the store."
    )
    table = [_row(size) for size in tuning._times]
    return Page(f"MoE tables for {tuning.engine}", [answer * bool(gains), table, *tuning.notes, Small(conditions)])


def _row(size: SizeTimes) -> dict[str, str]:
    row = {"tokens": str(size.tokens)}
    row |= {f"{n} us": microseconds(us) if (us := size.us(n)) else "fails" for n in ("defaults", "before", "after")}
    ratio = size.ratio("before")
    row |= ratio_cells(ratio._columns()) if ratio else dict.fromkeys(("ratio", "95% interval", "verdict"), "")
    for product, config in size.configs.items():
        tile = " x ".join(str(config[f"BLOCK_SIZE_{axis}"]) for axis in "MNK")
        row["tile" if len(size.configs) == 1 else f"{product} tile"] = tile
    return row

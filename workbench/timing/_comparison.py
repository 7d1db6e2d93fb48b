"""The same ops' times before and after a change, as a table for a pull request."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from ..common import DataFrame, Displayable, Machine, Ratio, data_frame, dispatch, with_parameters


@dataclass(frozen=True)
class Change:
    """One implementation's time on one case, in two benchmarks. `ratio` is the old time divided by the new."""

    impl: str
    case: dict[str, Any]
    old_us: float
    new_us: float
    ratio: Ratio


@dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """The result of `Bench.compare` and `compare_revisions`: a change for each implementation and case.

    `before` and `after` name the two sides. `notes` says what could not be compared, and how far to trust the rest.
    """

    op: str
    machine: Machine
    method: str
    before: str
    after: str
    changes: list[Change]
    notes: list[str]

    @property
    def speedup(self) -> float:
        """The geometric mean of the ratios. Above 1, the new version is faster."""
        return statistics.geometric_mean(change.ratio.value for change in self.changes)

    @property
    def frame(self) -> DataFrame:
        """A row for each implementation and case, with `before_us`, `after_us`, the ratio and the verdict."""
        columns = [
            {"impl": c.impl, "before_us": c.old_us, "after_us": c.new_us} | c.ratio._columns() for c in self.changes
        ]
        return data_frame(with_parameters(row, case=c.case) for row, c in zip(columns, self.changes, strict=True))

    def to_markdown(self) -> str:
        """Return the table, with its conditions, as Markdown."""
        return dispatch("page", self).markdown()


def widened(ratio: Ratio, drift: float) -> Ratio:
    """Allow for the whole machine having been up to `drift` times faster or slower in one of the runs."""
    factor = math.exp(abs(math.log(drift)))
    return Ratio(ratio.value, ratio.low / factor, ratio.high * factor)

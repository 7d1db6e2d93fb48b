"""What a sweep found."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common import Machine, Saved, perform
from ..declaring import label
from ._tables import merge_into_table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Trial:
    """One config on one case.

    `status` is "confirmed" (timed again among the finalists), "timed", "dropped" (a clear loser),
    "rejected" (see `cause` and `reason`) or "not tried" (the budget ran out). Without a GPU, a config
    that is not rejected is "passed" (in the interpreter, and it compiles) or only "compiled".
    """

    impl: str
    case: dict[str, Any]
    config: dict[str, Any]
    status: str
    us: float | None = None
    cause: str = ""
    reason: str = ""
    is_incumbent: bool = False
    is_winner: bool = False  # of its implementation, on its case
    in_table: bool = False


@dataclass(frozen=True, repr=False)
class Sweep(Saved):
    """`timer` and `cache` say how the times were taken. Without a GPU, `recorded` may hold a sweep from one."""

    op: str
    machine: Machine
    timer: str
    cache: str
    sources: dict[str, str]
    trials: list[Trial]
    table_cases: dict[str, dict[str, Any]] = field(default_factory=dict)
    too_large: list[dict[str, Any]] = field(default_factory=list)  # cases left out for want of a GPU
    not_storable: list[str] = field(default_factory=list)  # config parameters that JSON cannot hold
    reused: int = 0
    seconds: float = 0.0
    recorded: "Sweep | None" = None

    @property
    def best(self) -> list[Trial]:
        """The winner of each case; empty if nothing was timed."""
        winners: dict[str, list[Trial]] = {}
        for trial in self.trials:
            if trial.is_winner:
                winners.setdefault(label(trial.case), []).append(trial)
        return [min(trials, key=lambda trial: trial.us or 0) for trials in winners.values()]

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "rejected"]

    @property
    def frame(self) -> "pd.DataFrame":
        """A row for each trial, with a column for each parameter of the case and of the config."""
        import pandas as pd

        def row(trial: Trial) -> dict[str, Any]:
            return trial.case | trial.config | {k: v for k, v in vars(trial).items() if k not in ("case", "config")}

        return pd.DataFrame(map(row, self.trials))

    def plot(self) -> Any:
        """A plotly heat map of each config's time, relative to the best of its case."""
        return perform("plot", self)

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the tuned table, keeping an existing one's entries for other cases, and return its path.

        By default it goes where `backend="auto"` looks first. A `path` that does not end in .json is a
        folder of tables, such as the one that `$SERVING_KERNELS_TABLES` names.
        """
        if not self.best:
            hint = " The recorded sweep can be exported instead: sweep.recorded.export()." if self.recorded else ""
            raise ValueError(f"this sweep of {self.op} timed nothing, which takes a GPU, so it has no table.{hint}")
        for name in self.not_storable:
            raise ValueError(f"a table holds only numbers, text and booleans, but {name} has other values")
        run = asdict(self.machine) | {"timer": self.timer, "cache": self.cache, "sources": self.sources}
        entries = [
            dict(case=self.table_cases[label(t.case)], backend=t.impl, config=t.config, us=t.us, swept=t.case)  # noqa: C408
            for t in self.trials
            if t.in_table
        ]
        return merge_into_table(self.op, run, entries, path)


class SweepFailed(RuntimeError):
    """Every config was rejected on some case. `sweep` holds the trials."""

    def __init__(self, message: str, sweep: Sweep) -> None:
        super().__init__(message)
        self.sweep = sweep

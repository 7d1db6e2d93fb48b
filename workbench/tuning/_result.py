"""The result of a sweep."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..common import DataFrame, Machine, Savable, data_frame, dispatch, group_by, with_parameters
from ..declaring import label
from ..timing import method_name
from ._tables import merge_into_table


@dataclass(frozen=True)
class Trial:
    """The outcome of one config on one case.

    `status` is "confirmed" (shortlisted and measured again), "timed", "dropped" (clearly slower than the best),
    "rejected" (see `cause` and `reason`) or "not tried" (the budget ran out). Without a GPU, a config that is not
    rejected is "passed" (it is right in the interpreter, and it compiles) or only "compiled".
    """

    impl: str
    case: dict[str, Any]
    config: dict[str, Any]
    status: str
    us: float | None = None
    cause: str = ""
    reason: str = ""
    is_incumbent: bool = False
    is_winner: bool = False  # the best config of its implementation on its case
    in_table: bool = False


@dataclass(frozen=True, repr=False)
class Sweep(Savable):
    """The result of `sweep`: a trial for each config and case.

    `timer`, `cache`, `chain` and `producer` say how the times were taken, as in `Bench`. If `search` is "local", the
    trials are only those that the search came to. Without a GPU, `recorded` may hold a sweep that ran on one.
    """

    op: str
    machine: Machine
    timer: str
    cache: str
    sources: dict[str, str]
    trials: list[Trial]
    table_cases: dict[str, dict[str, Any]] = field(default_factory=dict)
    too_large: list[dict[str, Any]] = field(default_factory=list)  # cases that were too large to run without a GPU
    not_storable: list[str] = field(default_factory=list)  # config parameters that JSON cannot hold
    reused: int = 0
    seconds: float = 0.0
    recorded: "Sweep | None" = None
    chain: bool = False
    producer: str = ""
    search: str = "exhaustive"

    @property
    def method(self) -> str:
        """How the times were taken, such as "in a chain, cold" or "back to back, warm"."""
        return method_name(self.chain, self.cache, self.producer) if self.timer == "cuda graph" else "by a custom timer"

    @property
    def best(self) -> list[Trial]:
        """The fastest winning trial of each case. The list is empty if nothing was timed."""
        winners = group_by((trial for trial in self.trials if trial.is_winner), lambda trial: label(trial.case))
        return [min(trials, key=lambda trial: trial.us or 0) for trials in winners.values()]

    @property
    def rejected(self) -> list[Trial]:
        """The trials whose config was wrong, crashed, hung, did not compile or did not support the case."""
        return [trial for trial in self.trials if trial.status == "rejected"]

    @property
    def frame(self) -> DataFrame:
        """A row for each trial, with a column for each parameter of the case and of the config.

        A parameter whose name is another column's gets a prefix, as in `case_status` or `config_impl`.
        """
        outcomes = [{k: v for k, v in vars(trial).items() if k not in ("case", "config")} for trial in self.trials]
        pairs = zip(self.trials, outcomes, strict=True)
        return data_frame(with_parameters(outcome, case=t.case, config=t.config) for t, outcome in pairs)

    def plot(self) -> Any:
        """Draw a plotly heat map of each config's time, relative to the best of its case."""
        return dispatch("plot", self)

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the tuned table, keeping an existing one's entries for other cases, and return its path.

        By default it goes where `backend="auto"` looks first. A `path` that does not end in .json is a
        folder of tables, such as the one that `$SERVING_KERNELS_TABLES` names.
        """
        if not self.best:
            hint = " The recorded sweep can be exported instead: sweep.recorded.export()." if self.recorded else ""
            raise ValueError(f"this sweep of {self.op} timed nothing, which needs a GPU, so it has no table.{hint}")
        for name in self.not_storable:
            raise ValueError(f"a table holds only numbers, text and booleans, but {name} has other values")
        run = asdict(self.machine) | {"timer": self.timer, "cache": self.cache, "sources": self.sources}
        run |= {"chain": True} if self.chain else {}
        entries = [
            dict(case=self.table_cases[label(t.case)], backend=t.impl, config=t.config, us=t.us, swept=t.case)  # noqa: C408
            for t in self.trials
            if t.in_table
        ]
        return merge_into_table(self.op, run, entries, path)


class SweepFailed(RuntimeError):
    """Raised when a sweep rejects every config on some case. `sweep` holds the trials."""

    def __init__(self, message: str, sweep: Sweep) -> None:
        super().__init__(message)
        self.sweep = sweep

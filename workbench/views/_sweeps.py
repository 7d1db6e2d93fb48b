"""The page of a sweep: its winners and its rejections."""

import collections

from ..common import group_by, handles
from ..declaring import label
from ..tuning import Sweep, Trial
from ._page import Page, Small, Table, count, microseconds, split_parameters
from ._timings import NONE_RECORDED


def _name(trial: Trial) -> str:
    return f"{trial.impl}({label(trial.config)})"


@handles("page", Sweep)
def page(sweep: Sweep) -> Page:
    configs = {_name(trial) for trial in sweep.trials}
    rejected = {_name(trial) for trial in sweep.rejected}
    counts = ", ".join(f"{n} {status}" for status, n in collections.Counter(t.status for t in sweep.trials).items())
    summary = f"Trials: {counts}. {sweep.reused} came from the store; it took {sweep.seconds:.1f} s."
    is_local = sweep.search == "local"
    blocks: list[str | Table] = [summary + " The search was local, so a faster config may exist." * is_local]
    if sweep.best:
        blocks += winners(sweep, "Measured")
    else:
        skipped = f" Too large for a CPU: {count(len(sweep.too_large), 'case')}." if sweep.too_large else ""
        blocks.append(f"Configs were checked without a GPU, and compiled for {sweep.machine.arch}.{skipped}")
        blocks += winners(sweep.recorded, "Recorded") if sweep.recorded else [NONE_RECORDED]
    for cause, trials in rejected_by_cause(sweep.trials).items():
        blocks.append(f"{cause}: {count(len(trials), 'config')}, such as {_name(trials[0])}: {trials[0].reason}")
    return Page(f"Sweep of {sweep.op}: {count(len(configs), 'config')}, {len(rejected)} rejected", blocks)


def rejected_by_cause(trials: list[Trial]) -> dict[str, list[Trial]]:
    """Group the rejected configs by cause. Each config appears once, with its first rejection."""
    first = {_name(trial): trial for trial in reversed(trials) if trial.status == "rejected"}
    return dict(sorted(group_by(reversed(first.values()), lambda trial: trial.cause).items()))


def winners(sweep: Sweep, origin: str) -> list[str | Table]:
    varying, fixed = split_parameters(trial.case for trial in sweep.trials)
    table = []
    for best in sweep.best:
        incumbent = next(t for t in sweep.trials if t.is_incumbent and (t.impl, t.case) == (best.impl, best.case))
        assert best.us is not None
        row = {name: str(best.case.get(name, "")) for name in varying}
        row |= {"best": _name(best), "us": microseconds(best.us)}
        row["incumbent us"] = microseconds(incumbent.us) if incumbent.us else "rejected"
        row["gain"] = "kept" if best.is_incumbent else f"{incumbent.us / best.us:.2f}x" if incumbent.us else ""
        table.append(row)
    needed = {_name(trial) for trial in sweep.trials if trial.in_table}
    conditions = (f"With {fixed}. " if fixed else "") + f"Timed {sweep.method}. {origin} on {sweep.machine}."
    return [table, f"The table needs {count(len(needed), 'config')} to stay within 2% of the best.", Small(conditions)]

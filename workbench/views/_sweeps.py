"""A sweep as tables of winners and of rejections."""

import collections

from ..common import handles
from ..declaring import label
from ..tuning import Sweep, Trial
from ._page import Page, Table, count, microseconds, split_parameters
from ._timings import NONE_RECORDED


def _name(trial: Trial) -> str:
    return f"{trial.impl}({label(trial.config)})"


@handles("page", Sweep)
def page(sweep: Sweep) -> Page:
    configs = {_name(trial) for trial in sweep.trials}
    rejected = {_name(trial) for trial in sweep.rejected}
    tally = ", ".join(f"{n} {status}" for status, n in collections.Counter(t.status for t in sweep.trials).items())
    blocks: list[str | Table] = [f"Trials: {tally}. {sweep.reused} came from the store; it took {sweep.seconds:.1f} s."]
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
    """Each config once, by its first rejection."""
    by_cause: dict[str, list[Trial]] = {}
    for trial in reversed({_name(trial): trial for trial in reversed(trials) if trial.status == "rejected"}.values()):
        by_cause.setdefault(trial.cause, []).append(trial)
    return dict(sorted(by_cause.items()))


def winners(sweep: Sweep, verb: str) -> list[str | Table]:
    varying, fixed = split_parameters(trial.case for trial in sweep.trials)
    table = []
    for best in sweep.best:
        incumbent = next(t for t in sweep.trials if t.is_incumbent and (t.impl, t.case) == (best.impl, best.case))
        assert best.us is not None
        table.append(
            {name: str(best.case.get(name, "")) for name in varying}
            | {
                "best": _name(best),
                "us": microseconds(best.us),
                "incumbent us": microseconds(incumbent.us) if incumbent.us else "rejected",
                "gain": "kept" if best.is_incumbent else f"{incumbent.us / best.us:.2f}x" if incumbent.us else "",
            }
        )
    needed = {_name(trial) for trial in sweep.trials if trial.in_table}
    method = f"{verb} on {sweep.machine}; timer: {sweep.timer}, {sweep.cache}."
    return [method, fixed, table, f"The table needs {count(len(needed), 'config')} to stay within 2% of the best."]

"""Which cases of a recorded benchmark were timed with something that no longer ships. Needs no GPU."""

from typing import Any

import workbench as wb
from scripts._paths import RECORDED
from scripts.record_results import OTHER_DATA
from workbench._cases import label
from workbench.timing._bench import timed_source


def outdated_cases(bench: wb.Bench) -> set[str]:
    """The labels of the cases where our source, or the config of one of our back ends, has changed since."""
    op = wb.ops[bench.op]
    own = {entrant.name: entrant.source for entrant in bench.entrants if not entrant.is_peer}
    if any(name not in op.impls or timed_source(op[name]) != source for name, source in own.items()):
        return {label(timing.case) for timing in bench.timings}

    def form(case: dict[str, Any]) -> str:
        return label({name: value for name, value in case.items() if name not in OTHER_DATA.get(op.name, {})})

    # From the sweeps, because building the largest inputs again would take gigabytes.
    sweeps = wb.load(RECORDED / f"sweep_{op.name}.json")
    table_cases = {form(trial.case): sweep.table_cases[label(trial.case)] for sweep in sweeps for trial in sweep.best}
    outdated = set()
    for timing in bench.timings:
        if timing.impl not in own or not op[timing.impl].space:
            continue
        if form(timing.case) not in table_cases:
            raise ValueError(f"{op.name} has no recorded sweep at {label(timing.case)}: run `make tables` first")
        if timing.config != op[timing.impl]._tuned_at(table_cases[form(timing.case)], bench.machine.arch):
            outdated.add(label(timing.case))
    return outdated

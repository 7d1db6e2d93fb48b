"""The page of a comparison between two versions of an op."""

import collections

from ..common import handles
from ..timing import Comparison
from ._page import Page, Small, count, microseconds, split_parameters
from ._timings import ratio_cells


@handles("page", Comparison)
def page(comparison: Comparison) -> Page:
    changes = comparison.changes
    varying, fixed = split_parameters(change.case for change in changes)
    table = [
        {name: str(change.case.get(name, "")) for name in varying}
        | {
            "implementation": change.impl,
            "before us": microseconds(change.old_us),
            "after us": microseconds(change.new_us),
        }
        | ratio_cells(change.ratio._columns())
        for change in changes
    ]
    verdicts = collections.Counter(change.ratio.verdict for change in changes)
    tally = ", ".join(f"{n} {verdict}" for verdict, n in verdicts.most_common())
    sides = "" if comparison.before == "before" else f"Before is {comparison.before}, and after is {comparison.after}. "
    conditions = f"{sides}{f'With {fixed}. ' if fixed else ''}Timed {comparison.method}, on {comparison.machine}."
    summary = (
        f"After the change it is {comparison.speedup:.2f}x as fast, over {count(len(changes), 'timing')}: {tally}."
    )
    return Page(f"Comparison of {comparison.op}", [summary, table, *map(Small, [*comparison.notes, conditions])])

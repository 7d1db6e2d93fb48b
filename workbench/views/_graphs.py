"""A comparison of graphs on and off as a table."""

from ..common import handles
from ..graph_bench import GraphComparison
from ._page import Page, microseconds
from ._timings import NONE_RECORDED, provenance, ratio_cells

_VERDICTS = {
    "faster": "graphs are faster",
    "slower": "graphs are slower",
    "same": "graphs make no difference",
    "unresolved": "unresolved; more rounds may settle it",
    "mixed": "graphs are faster at some sizes and slower at others, so capture only those that gain",
}


@handles("page", GraphComparison)
def page(result: GraphComparison) -> Page:
    headline = f"Graphs of {result.name}"
    if not result.timings:
        return Page(headline, [NONE_RECORDED])
    table = [
        {
            "phase": row["phase"],
            "tokens": str(row["tokens"]),
            "padded to": str(row["size"]),
            "off us": microseconds(row["off_us"]),
            "on us": microseconds(row["on_us"]),
        }
        | ratio_cells(row)
        for row in result._rows
    ]
    rounds = len(result.timings[0].on)
    return Page(
        headline,
        [
            f"{provenance(result)}.",
            f"Microseconds a step by the wall clock, over {rounds} rounds. A ratio above 1 favours graphs.",
            table,
            *(
                f"{phase}: {r.value:.2f}x ({r.low:.2f} to {r.high:.2f}), {_VERDICTS[result.verdicts[phase]]}."
                for phase, r in result._ratios.items()
            ),
        ],
    )

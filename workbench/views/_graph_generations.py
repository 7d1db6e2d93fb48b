"""A comparison of generations as a table for each metric."""

from typing import Any

from ..common import handles
from ..graph_bench import GenerationComparison
from ._page import Page, count
from ._timings import NONE_RECORDED, provenance, ratio_cells

METRICS = {
    "ttft": "time to first token, ms",
    "tpot": "time per output token, ms",
    "itl": "inter-token latency, ms",
    "throughput": "throughput, tokens/s",
}


@handles("page", GenerationComparison)
def page(result: GenerationComparison) -> Page:
    headline, left_out = f"Timings of {result.name}", [f"Left out: {reason}" for reason in result.left_out]
    if not result.timings:
        return Page(headline, [*left_out] or [NONE_RECORDED])
    first = result.timings[0]
    others = [f"{t.variant} yields {sum(t.counts)} tokens." for t in result.timings if t.counts != first.counts]
    return Page(
        headline,
        [
            f"{provenance(result)}.",
            f"By the wall clock, over {len(first.waits)} rounds of {count(first.counts[0], 'request')} and "
            f"{sum(first.counts)} tokens. Ratios are to {first.variant}, and above 1 is faster.",
            *others,
            *([_line(row) for row in result._rows if row["metric"] == metric] for metric in METRICS),
            *left_out,
        ],
    )


def _line(row: dict[str, Any]) -> dict[str, str]:
    if row["metric"] == "throughput":
        figures = {name: f"{row[name]:,.0f}" for name in ("mean", "median")}
    else:
        figures = {name: f"{row[name.lower()]:.3f}" for name in ("mean", "median", "P90", "P99")}
    return {METRICS[row["metric"]]: row["variant"]} | figures | ratio_cells(row)

"""The pages that compare graphs on with graphs off, and that compare generations."""

from typing import Any

from ..common import handles
from ..graph_bench import GenerationComparison, GraphComparison
from ._page import Page, Small, count, microseconds
from ._timings import NONE_RECORDED, provenance, ratio_cells

METRICS = {
    "ttft": "time to first token, ms",
    "tpot": "time per output token, ms",
    "itl": "inter-token latency, ms",
    "throughput": "throughput, tokens/s",
}
_VERDICTS = {
    "faster": "graphs are faster",
    "slower": "graphs are slower",
    "same": "graphs make no difference",
    "unresolved": "unresolved; more rounds may settle it",
    "mixed": "graphs are faster at some sizes and slower at others, so capture only those that gain",
}


@handles("page", GraphComparison)
def steps_page(result: GraphComparison) -> Page:
    headline = f"Graphs of {result.name}"
    if not result.timings:
        return Page(headline, [NONE_RECORDED])
    table = [
        {"phase": row["phase"], "tokens": str(row["tokens"]), "padded to": str(row["size"])}
        | {"off us": microseconds(row["off_us"]), "on us": microseconds(row["on_us"])}
        | ratio_cells(row)
        for row in result._rows
    ]
    rounds = len(result.timings[0].on)
    method = f"Microseconds per step by the wall clock, over {rounds} rounds. A ratio above 1 favours graphs."
    verdicts = [
        f"{phase}: {ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f}), {_VERDICTS[result.verdicts[phase]]}."
        for phase, ratio in result._ratios.items()
    ]
    return Page(headline, [*verdicts, table, Small(method), Small(f"{provenance(result)}.")])


@handles("page", GenerationComparison)
def generations_page(result: GenerationComparison) -> Page:
    headline, left_out = f"Timings of {result.name}", [f"Left out: {reason}" for reason in result.left_out]
    if not result.timings:
        return Page(headline, [*left_out] or [NONE_RECORDED])
    first = result.timings[0]
    others = [f"{t.variant} yields {sum(t.counts)} tokens." for t in result.timings if t.counts != first.counts]
    method = (
        f"By the wall clock, over {len(first.waits)} rounds of {count(first.counts[0], 'request')} and "
        f"{sum(first.counts)} tokens. Ratios are to {first.variant}, and above 1 is faster."
    )
    tables = [[_metric_row(row) for row in result._rows if row["metric"] == metric] for metric in METRICS]
    rates = [row for row in result._rows if row["metric"] == "throughput"]
    answer = _throughput(max(rates[1:] or rates, key=lambda row: row["mean"]), first.variant)
    small_print = [Small(method), Small(f"{provenance(result)}.")]
    return Page(headline, [answer, *others, *tables, *left_out, *small_print])


def _throughput(row: dict[str, Any], baseline: str) -> str:
    rate = f"{row['variant']} generates {row['mean']:,.0f} tokens/s"
    if row["variant"] == baseline:
        return f"{rate}."
    ratio = ratio_cells(row)
    return f"{rate}, {ratio['ratio']} as many as {baseline} ({ratio['95% interval']}): {ratio['verdict']}."


def _metric_row(row: dict[str, Any]) -> dict[str, str]:
    if row["metric"] == "throughput":
        numbers = {name: f"{row[name]:,.0f}" for name in ("mean", "median")}
    else:
        numbers = {name: f"{row[name.lower()]:.3f}" for name in ("mean", "median", "P90", "P99")}
    return {METRICS[row["metric"]]: row["variant"]} | numbers | ratio_cells(row)

"""Plotly figures of steps with graphs on and off, and of generations."""

from __future__ import annotations  # plotly loads a class when it is first named, which is slow

from html import escape

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..common import handles
from ..graph_bench import GenerationComparison, GraphComparison
from ._figures import OWN_COLOURS, empty_figure, styled
from ._graphs import METRICS
from ._timings import NONE_RECORDED, provenance


@handles("plot", GraphComparison)
def steps(result: GraphComparison) -> go.Figure:
    if not result.timings:
        return empty_figure(result.name, NONE_RECORDED)
    titles = [f"{phase}: {verdict}" for phase, verdict in result.verdicts.items()]
    figure = make_subplots(1, len(titles), subplot_titles=titles).update_annotations(font_size=12)
    for column, phase in enumerate(result.verdicts, 1):
        rows = [row for row in result._rows if row["phase"] == phase]
        tokens = [row["tokens"] for row in rows]
        for way, colour in zip(("off", "on"), OWN_COLOURS, strict=False):
            line = go.Scatter(
                name=f"graphs {way}", legendgroup=way, showlegend=column == 1, mode="lines+markers", line_color=colour,
                x=tokens, y=[round(row[f"{way}_us"], 1) for row in rows],
            )  # fmt: skip
            figure.add_trace(line, row=1, col=column)
        figure.update_xaxes(type="log", title_text="tokens", tickvals=tokens, tickformat="d", col=column)
    figure.update_yaxes(rangemode="tozero", showgrid=True).update_yaxes(title_text="microseconds per step", col=1)
    return styled(figure, result.name, provenance(result), 420)


@handles("plot", GenerationComparison)
def generations(result: GenerationComparison) -> go.Figure:
    if not result.timings:
        return empty_figure(result.name, "Nothing could be timed." if result.left_out else NONE_RECORDED)
    figure = make_subplots(1, len(METRICS), shared_yaxes=True, horizontal_spacing=0.03)
    for column, (metric, title) in enumerate(METRICS.items(), 1):
        rows = [row for row in result._rows if row["metric"] == metric]
        tails = {"array": [round(row["p99"] - row["median"], 3) for row in rows], "arrayminus": [0] * len(rows)}
        bars = go.Bar(
            x=[round(row["median"], 3) for row in rows], y=[escape(row["variant"]) for row in rows], orientation="h",
            name=metric, showlegend=False, marker_color=[OWN_COLOURS[i % len(OWN_COLOURS)] for i in range(len(rows))],
            error_x=None if metric == "throughput" else tails | {"symmetric": False, "thickness": 1},
        )  # fmt: skip
        figure.add_trace(bars, row=1, col=column).update_xaxes(title_text=title, title_font_size=11, col=column)
    figure.update_yaxes(type="category", autorange="reversed")
    title = f"{result.name}: medians, with whiskers to P99"
    return styled(figure, title, provenance(result), 200 + 40 * len(result.timings))

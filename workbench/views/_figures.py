"""Plotly figures of benchmarks, sweeps and mismatches."""

from __future__ import annotations  # plotly loads a class when it is first named, which is slow

import math
from html import escape
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..checking import Mismatch
from ..common import group_by, handles
from ..declaring import label
from ..timing import Bench, Candidate
from ..tuning import Sweep
from ._page import split_parameters
from ._timings import NONE_RECORDED, provenance

# A figure cannot know the notebook's theme. So it has no background, and all its colours are mid-tones.
OWN_COLOURS = ("#1482C8", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#7B68D9")
_PEER_COLOURS = ("#A6A6A6", "#6B7785", "#E69F00", "#A5705F", "#B8457F", "#999933")
_INK, _FAINT, _CLEAR = "#7D7D7D", "rgba(128,128,128,0.2)", "rgba(0,0,0,0)"
_AXIS = {
    "showline": True, "showgrid": False, "zeroline": False, "automargin": True, "ticks": "outside",
    "linecolor": _INK, "tickcolor": _INK, "gridcolor": _FAINT, "title": {"standoff": 15},
}  # fmt: skip
_TEMPLATE = {
    "layout": {
        "paper_bgcolor": _CLEAR, "plot_bgcolor": _CLEAR, "font": {"color": _INK}, "title": {"x": 0.05},
        "xaxis": _AXIS, "yaxis": _AXIS, "modebar": {"bgcolor": _CLEAR, "color": _INK, "activecolor": OWN_COLOURS[0]},
    },
    "data": {
        "bar": [{"error_x": {"color": _INK}, "marker": {"line": {"width": 0}}}],
        "heatmap": [{"colorbar": {"outlinewidth": 0}}],
    },
}  # fmt: skip
_FLOOR_LINE = {"color": _INK, "dash": "dash", "width": 1.5}
_SLOWDOWN_SCALE = [[0, "#3FA66B"], [0.15, "#C9B53A"], [1, "#D9542F"]]
_MAX_CONFIGS_SHOWN = 40


def styled(figure: go.Figure, title: str, subtitle: str, height: int) -> go.Figure:
    heading = {"text": escape(title), "subtitle": {"text": escape(subtitle), "font": {"size": 11}}}
    return figure.update_layout(template=_TEMPLATE, title=heading, height=height, margin={"t": 100})


def empty_figure(title: str, reason: str) -> go.Figure:
    return styled(go.Figure(), title, reason, 140).update_xaxes(visible=False).update_yaxes(visible=False)


def _colour(candidate: Candidate) -> str:
    palette = _PEER_COLOURS if candidate.is_peer else OWN_COLOURS
    return palette[candidate.colour % len(palette)]


def _size_parameter(cases: list[dict[str, Any]], varying: list[str]) -> str | None:
    sizes = [name for name in varying if all(type(case.get(name)) is int and case[name] > 0 for case in cases)]
    return max(sizes, key=lambda name: len({case[name] for case in cases}), default=None)


@handles("plot", Bench)
def bench(result: Bench, roofline: bool) -> go.Figure:
    if not result.timings:
        return empty_figure(result.op, "Nothing could be timed." if result.machine.card else NONE_RECORDED)
    if roofline and all(row["flops"] for row in result._rows):
        return _two_sided_roofline(result)
    cases = [timing.case for timing in result.timings]
    varying, fixed = split_parameters(cases)
    size = _size_parameter(cases, varying)
    panels = group_by(result._rows, lambda row: label({n: row["parameters"].get(n) for n in varying if n != size}))
    columns = min(len(panels), 2 if len(panels) in (2, 4) else 3)
    lines = math.ceil(len(panels) / columns)
    figure = make_subplots(lines, columns, subplot_titles=list(map(escape, panels)), vertical_spacing=0.3 / lines)
    figure.update_annotations(font_size=12)
    in_legend: set[str] = set()
    for position, rows in enumerate(panels.values()):
        place = {"row": position // columns + 1, "col": position % columns + 1}
        for trace in _lines(result, rows, size, roofline) if size or roofline else _bars(result, rows):
            figure.add_trace(trace.update(legendgroup=trace.name, showlegend=trace.name not in in_legend), **place)
            in_legend.add(trace.name)
        if size and not roofline:
            figure.update_xaxes(tickvals=sorted({row["parameters"][size] for row in rows}), tickformat="d", **place)
    if size or roofline:
        figure.update_xaxes(type="log", title_text="bytes moved" if roofline else escape(size or ""), title_standoff=4)
        figure.update_yaxes(type="log", dtick="D2", minorloglabels="complete", showgrid=True)
    if roofline:
        figure.update_xaxes(dtick=1, exponentformat="SI")
    figure.update_yaxes(title_text="GB/s" if roofline else "microseconds per call", col=1)
    title = f"{result.op}, {result.method}" + (f" ({fixed})" if 0 < len(fixed) < 60 else "")
    return styled(figure, title, provenance(result), 140 + 300 * lines)


def _lines(result: Bench, rows: list[dict[str, Any]], size: str | None, roofline: bool) -> list[go.Scatter]:
    def points(of: list[dict[str, Any]], time: str) -> dict[str, Any]:
        pairs = sorted(
            (row["nbytes"], row["nbytes"] / row[time] / 1000) if roofline else (row["parameters"][size], row[time])
            for row in of
        )
        return {"x": [x for x, _ in pairs], "y": [round(y, 3) for _, y in pairs]}

    traces = [
        go.Scatter(
            name=escape(candidate.name), mode="lines+markers", **points(own, "us"),
            line={"color": _colour(candidate), "dash": "dot" if candidate.is_peer else "solid"},
        )
        for candidate in result.entrants
        if (own := [row for row in rows if row["impl"] == candidate.name])
    ]  # fmt: skip
    floor = points(list({row["case"]: row for row in rows}.values()), "floor_us")
    return [*traces, go.Scatter(name="roof" if roofline else "floor", mode="lines", line=_FLOOR_LINE, **floor)]


def _two_sided_roofline(result: Bench) -> go.Figure:
    """Memory's bandwidth limits a kernel with few operations per byte, and the peak of arithmetic limits the rest."""
    assert result.floors is not None
    figure, rows = go.Figure(), sorted(result._rows, key=_intensity)
    for candidate in result.entrants:
        own = [row for row in rows if row["impl"] == candidate.name]
        marker = {"color": _colour(candidate), "size": 9, "symbol": "circle-open" if candidate.is_peer else "circle"}
        points = {"x": list(map(_intensity, own)), "y": [round(row["tflops"], 3) for row in own]}
        figure.add_scatter(name=escape(candidate.name), mode="markers", marker=marker, **points)
        figure.data[-1].text = [escape(row["case"]) for row in own]
    tbps = result.floors.gbps("warm" if result.chain and result.producer else result.cache) / 1000
    for arithmetic, peak in result.floors.tflops.items():
        ridge = peak / tbps
        x = [min(_intensity(rows[0]), ridge) / 2, ridge, max(_intensity(rows[-1]), ridge) * 2]
        figure.add_scatter(name=f"roof, {arithmetic}", mode="lines", line=_FLOOR_LINE, x=x, y=[x[0] * tbps, peak, peak])
    figure.update_xaxes(type="log", title_text="floating-point operations per byte", dtick=1, showgrid=True)
    figure.update_yaxes(type="log", title_text="TFLOP/s", dtick=1, showgrid=True)
    return styled(figure, f"{result.op}, {result.method}", provenance(result), 440)


def _intensity(row: dict[str, Any]) -> float:
    return row["flops"] / max(1, row["nbytes"])


def _bars(result: Bench, rows: list[dict[str, Any]]) -> list[Any]:
    colours = {candidate.name: _colour(candidate) for candidate in result.entrants}
    names, bars = [escape(row["impl"]) for row in rows], []
    for name, row in zip(names, rows, strict=True):
        bars.append(go.Bar(name=name, x=[name], y=[row["us"]], marker_color=colours[row["impl"]]))
    floor = go.Scatter(name="floor", x=names, y=[row["floor_us"] for row in rows], mode="lines", line=_FLOOR_LINE)
    return [*bars, floor]


@handles("plot", Sweep)
def sweep(result: Sweep) -> go.Figure:
    shown = result if result.best else result.recorded
    if shown is None:
        return empty_figure(result.op, NONE_RECORDED)
    varying, _ = split_parameters(trial.case for trial in shown.trials)
    fastest = {label(best.case): min(t.us for t in shown.trials if t.us and t.case == best.case) for best in shown.best}
    slowdowns: dict[str, dict[str, float]] = {}
    for trial in shown.trials:
        if trial.us and label(trial.case) in fastest:
            name = (f"{trial.impl}: " if len(shown.sources) > 1 else "") + label(trial.config)
            slowdowns.setdefault(name, {})[label(trial.case)] = round(trial.us / fastest[label(trial.case)], 2)
    names = sorted(slowdowns, key=lambda name: max(slowdowns[name].values()))[:_MAX_CONFIGS_SHOWN]
    heat = go.Heatmap(
        x=[escape(label({name: best.case[name] for name in varying}) or "all") for best in shown.best],
        y=list(map(escape, names)),
        z=[[slowdowns[name].get(case) for case in fastest] for name in names],
        texttemplate="%{z:.2f}", textfont_color="black", colorscale=_SLOWDOWN_SCALE, zmin=1, zmax=2, xgap=1, ygap=1,
        colorbar_title="time / best",
    )  # fmt: skip
    title = f"{shown.op}: configs by their worst case"
    title += f" (the best {len(names)} of {len(slowdowns)})" if len(names) < len(slowdowns) else ""
    subtitle = f"{'Measured' if shown is result else 'Recorded'} on {shown.machine}"
    figure = go.Figure(heat).update_yaxes(autorange="reversed", dtick=1).update_xaxes(type="category")
    return styled(figure, title, subtitle, 220 + 20 * len(names))


@handles("plot", Mismatch)
def error_map(mismatch: Mismatch) -> go.Figure:
    if not mismatch.error_map:
        return empty_figure("No map", "The fault is not in an output's elements.")
    (rows, columns), patches = mismatch.shape, mismatch.error_map
    high, wide = rows / len(patches), columns / len(patches[0])
    heat = go.Heatmap(
        z=patches, x0=wide / 2 - 0.5, dx=wide, y0=high / 2 - 0.5, dy=high, zmin=0, zmax=1, xgap=1, ygap=1,
        colorscale=[[0, _FAINT], [1e-9, "rgba(213,94,0,0.4)"], [1, "#D55E00"]], colorbar_title="fraction wrong",
    )  # fmt: skip
    figure = go.Figure(heat).update_xaxes(title_text="column").update_yaxes(title_text="row", autorange="reversed")
    return styled(figure, f"Errors in {mismatch.output}", mismatch.pattern or "", 320)

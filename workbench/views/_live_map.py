"""The heat map of a sweep that may still be running."""

from __future__ import annotations  # plotly loads a class when it is first named, which is slow

import math
from html import escape

import plotly.graph_objects as go

from ..declaring import label
from ..tuning import Sweep, Trial
from ._page import Page, count, microseconds
from ._sweeps import rejected_by_cause

_MAX_ROWS = 64
# Cells without a time get values below any ratio rather than None, so that they can be clicked too.
_REJECTED, _PENDING, _CHECKED = 0.7, 0.8, 0.9
_SCALE = {_REJECTED: "#666", _PENDING: "#ddd", _CHECKED: "#cde3f3", 1: "#7fcd91", 1.1: "#fff3b0", 2: "#ee7755"}
_STATUS_LABELS = {"rejected": "rejected", "passed": "right", "compiled": "compiles", "not tried": ""}


def empty_map() -> go.Figure:
    scale = [((value - _REJECTED) / (2 - _REJECTED), colour) for value, colour in _SCALE.items()]
    heat = go.Heatmap(
        zmin=_REJECTED, zmax=2, colorscale=scale, showscale=False, xgap=2, ygap=2, texttemplate="%{text}",
        hovertemplate="%{y}<br>%{hovertext}<extra></extra>",
    )  # fmt: skip
    clear, axis = "rgba(0,0,0,0)", {"type": "category", "fixedrange": True, "automargin": True, "showgrid": False}
    figure = go.Figure(heat).update_xaxes(side="top", **axis).update_yaxes(autorange="reversed", dtick=1, **axis)
    return figure.update_layout(
        template="none", paper_bgcolor=clear, plot_bgcolor=clear, margin={"t": 28, "b": 8, "r": 8}, font_size=11
    )


def map_caption(trials: list[Trial], result: Sweep | None, recorded: Sweep | None, has_own_timer: bool) -> str:
    if any(trial.us for trial in trials):
        caption = f"Microseconds{' by your timer' * has_own_timer}, coloured from each column's best to twice that."
        caption += "" if result else " They are rough until the sweep ends."
    elif recorded:
        caption = f"Microseconds recorded on {recorded.machine}. A sweep here checks and compiles each config."
    elif not trials:
        return ""
    elif result is None:
        caption = "Nothing has been timed."
    else:
        caption = "Timing needs a GPU, and no sweep of this source and case is recorded."
    if result and result.too_large:
        caption += f" Too large for a CPU: {'; '.join(map(label, result.too_large))}."
    rows = len({label(trial.config) for trial in [*trials, *(recorded.trials if recorded else [])]})
    if rows > _MAX_ROWS:
        caption += f" The best {_MAX_ROWS} of {rows} configs are drawn."
    return f"{caption} Click a cell to choose it."


def rejections(trials: list[Trial]) -> str:
    """List the causes of rejection as HTML. Each expands to show its configs."""
    return "".join(
        f"<details><summary>{escape(cause)}: {count(len(alike), 'config')}</summary>"
        + "".join(Page(label(trial.config), [trial.reason]).html() for trial in alike[:_MAX_ROWS])
        + "</details>"
        for cause, alike in rejected_by_cause(trials).items()
    )


def draw_map(
    figure: go.FigureWidget, live: list[Trial], recorded: list[Trial], size: str | None
) -> dict[tuple[str, str], Trial]:
    """Draw the map, and return each cell's trial by (column label, row label). Times of two runs are never mixed."""

    def cells(trials: list[Trial]) -> dict[tuple[str, str], Trial]:
        return {
            (escape(label({size: t.case[size]})) if size else "the case", escape(label(t.config)) or "no config"): t
            for t in trials
        }

    here = cells(live)
    timed = here if any(trial.us for trial in live) or not recorded else cells(recorded)
    every = timed | here
    columns = sorted({column for column, _ in every}, key=lambda column: (len(column), column))
    best = {c: min((t.us for (column, _), t in timed.items() if column == c and t.us), default=0.0) for c in columns}
    ratios = {cell: trial.us / best[cell[0]] for cell, trial in timed.items() if trial.us}
    configs = {row: trial.config for (_, row), trial in every.items()}
    rows = sorted(configs, key=lambda row: min(ratios.get((column, row), math.inf) for column in columns))[:_MAX_ROWS]
    rows.sort(key=lambda row: [(len(str(value)), str(value)) for value in configs[row].values()])

    def appearance(cell: tuple[str, str]) -> tuple[float | None, str, str]:
        if (trial := every.get(cell)) is None:
            return None, "", ""
        if trial.status == "rejected":
            return _REJECTED, _STATUS_LABELS[trial.status], escape(trial.cause)
        mark = _STATUS_LABELS.get(trial.status, "")
        if us := cell in ratios and timed[cell].us:
            text = f"<b>{microseconds(us)} ★</b>" if timed[cell].is_winner else microseconds(us)
            return min(ratios[cell], 2), ", ".join(filter(None, [text, mark])), f"{ratios[cell]:.2f} times the best"
        return _CHECKED if mark else _PENDING, mark, trial.status

    appearances = [[appearance((column, row)) for column in columns] for row in rows]
    z, text, hover = ([[each[part] for each in line] for line in appearances] for part in range(3))
    with figure.batch_update():
        figure.data[0].update(x=columns, y=rows, z=z, text=text, hovertext=hover)
        widest = max(map(len, rows), default=0)
        figure.update_layout(height=40 + 18 * len(rows), width=min(1000, 40 + 7 * widest + 96 * len(columns)))
    return every

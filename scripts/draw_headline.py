"""Draw the README's plot from the recorded benchmark: a dot for every case. Needs Chromium or Chrome, but no GPU."""

import hashlib
import math

import plotly.graph_objects as go

from scripts._paths import ROOT
from scripts.write_figures import headline_cases, headline_machines, recorded_benches

PICTURE = ROOT / "docs" / "images" / "speed.svg"
_BATCHES = [1, 8, 64, 512, 4096, 16384]

Dot = tuple[str, int, float]


def dots() -> list[Dot]:
    """Each case's row of the plot, batch size and ratio."""
    return [
        (title.replace("`", ""), int(batch), round(float(ratio), 3))
        for title, frame in headline_cases(recorded_benches()).items()
        for batch, ratio in zip(frame["tokens" if "tokens" in frame else "rows"], frame.ratio, strict=True)
    ]


def stamp() -> str:
    """Ends the picture, so that a test can tell whether it shows the recorded run."""
    data = dots(), headline_machines(recorded_benches())
    return f"<!-- data {hashlib.sha256(repr(data).encode()).hexdigest()[:16]} -->\n"


def figure() -> go.Figure:
    titles, batches, ratios = zip(*dots(), strict=True)
    rows, octaves = list(dict.fromkeys(titles)), [math.log2(batch) for batch in batches]
    # Larger batches lie lower within a row, or equal ratios would hide each other.
    heights = [rows.index(title) + 0.6 * (o / max(octaves) - 0.5) for title, o in zip(titles, octaves, strict=True)]
    bar = {"title": "batch size", "tickvals": list(map(math.log2, _BATCHES)), "ticktext": _BATCHES, "thickness": 12}
    marker = {"color": octaves, "colorscale": "Viridis", "colorbar": bar, "size": 8, "line_width": 0.5}
    plot = go.Figure(go.Scatter(x=ratios, y=heights, mode="markers", marker=marker))
    plot.add_vline(1, line_dash="dash", line_color="#555", line_width=1, opacity=1)
    for row in range(0, len(rows), 2):
        plot.add_hrect(row - 0.5, row + 0.5, fillcolor="#f3f3f3", opacity=1, line_width=0, layer="below")
    plot.update_xaxes(type="log", title="speed-up over the fastest peer of the case", ticksuffix="x", showgrid=True)
    plot.update_xaxes(tickvals=[0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12])
    plot.update_yaxes(tickvals=list(range(len(rows))), ticktext=rows, range=[len(rows) - 0.5, -0.5], ticks="")
    title = {"text": "<br>".join(headline_machines(recorded_benches())), "font_size": 12}
    size = {"width": 900, "height": 110 + 32 * len(rows), "margin": {"t": 60, "b": 50}}
    return plot.update_layout(template="simple_white", title=title, **size)


if __name__ == "__main__":
    PICTURE.write_text(f"{figure().to_image('svg').decode()}\n{stamp()}")

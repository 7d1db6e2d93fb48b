"""The tuner's map: a row for each config and a column for each size, sorted by speed."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from ..common import group_by
from ..declaring import label, parameters_of
from ..tuning import Trial
from ._page import Page, count, microseconds
from ._sweeps import rejected_by_cause

_MAX_ROWS = 1000
_MAX_REJECTIONS = 64
# Translucent, so that the theme's own text colour is legible on them. Each serves up to that ratio to the best time.
_SHADES = {1.02: "#1a5a", 1.1: "#6b46", 1.3: "#db15", 2: "#e826", math.inf: "#d437"}
_REJECTED = "#8884"
_UNTIMED = {"rejected": "rejected", "passed": "right", "compiled": "compiles", "not tried": "·"}


def config_id(impl: str, config: Mapping[str, Any]) -> str:
    """Identifies a row of the map."""
    return f"{impl}({label(dict(sorted(config.items())))})"


def fastest(trials: Iterable[Trial]) -> Trial | None:
    """The best trial of one case. Once an implementation has a winner, its other configs' rough times do not count."""
    by_impl = group_by((trial for trial in trials if trial.us), lambda trial: trial.impl)
    contenders = [t for own in by_impl.values() for t in [t for t in own if t.is_winner] or own]
    return min(contenders, key=lambda trial: trial.us or 0, default=None)


@dataclass
class SpeedMap:
    """`size` names the case parameter of the columns. `chosen_row` and `chosen_size` place the chosen cell."""

    trials: list[Trial]
    size: str | None
    chosen_row: str
    chosen_size: int | None

    def __post_init__(self) -> None:
        by_row = group_by(self.trials, lambda trial: config_id(trial.impl, trial.config))
        self._rows = {row: {self._column(trial): trial for trial in trials} for row, trials in by_row.items()}
        self._best = {column: fastest(trials) for column, trials in group_by(self.trials, self._column).items()}
        self._columns = sorted({*self._best, self.chosen_size}, key=lambda size: size or 0)
        self._parameters = parameters_of([trials[0].config for trials in by_row.values()])
        self._has_impls = len({trial.impl for trial in self.trials}) > 1

    def _column(self, trial: Trial) -> Any:
        return trial.case[self.size] if self.size else None

    def _ratio(self, trial: Trial | None) -> float:
        best = trial and self._best[self._column(trial)]
        return trial.us / best.us if trial and trial.us and best and best.us else math.inf

    def _order(self, row: str) -> tuple[float, float, bool]:
        cells = self._rows[row]
        is_rejected = any(trial.status == "rejected" for trial in cells.values())
        return self._ratio(cells.get(self.chosen_size)), min(map(self._ratio, cells.values())), is_rejected

    def html(self, max_rows: int = _MAX_ROWS) -> str:
        """Draw the fastest rows at the chosen size, and the chosen row wherever it ranks."""
        if not self.trials:
            return ""
        ranked = list(enumerate(sorted(self._rows, key=self._order), 1))
        drawn = [self._row(rank, row) for rank, row in ranked if rank <= max_rows or row == self.chosen_row]
        more = f"<div>and {count(len(ranked) - len(drawn), 'more config')}</div>" if len(drawn) < len(ranked) else ""
        return f'<table class="wb-map"><thead>{self._header()}</thead><tbody>{"".join(drawn)}</tbody></table>{more}'

    def _header(self) -> str:
        names = ["#", *["impl"] * self._has_impls, *self._parameters]
        cells = [f"<th>{escape(name)}</th>" for name in names]
        for column in self._columns:
            text = f"{self.size}={column}" if column == self._columns[0] else str(column)
            arrow = " ▾" * (column == self.chosen_size)
            cells.append(f'<th data-size="{json.dumps(column)}">{escape(text) if self.size else "us"}{arrow}</th>')
        return f"<tr>{''.join(cells)}</tr>"

    def _row(self, rank: int, row: str) -> str:
        cells, is_chosen = self._rows[row], row == self.chosen_row
        first = next(iter(cells.values()))
        texts = [rank, *[first.impl] * self._has_impls, *(first.config.get(name, "") for name in self._parameters)]
        names = "".join(f"<td>{escape(str(text))}</td>" for text in texts)
        times = "".join(self._cell(cells.get(c), is_chosen and c == self.chosen_size) for c in self._columns)
        marks = ' class="wb-chosen" style="font-weight:bold"' * is_chosen
        return f'<tr data-row="{escape(row)}"{marks}>{names}{times}</tr>'

    def _cell(self, trial: Trial | None, is_chosen: bool) -> str:
        text, styles = "", ["outline:2px solid #38d;outline-offset:-2px"] * is_chosen
        if trial and trial.us:
            text = "★ " * (trial is self._best[self._column(trial)]) + microseconds(trial.us)
            shade = next((shade for most, shade in _SHADES.items() if self._ratio(trial) <= most), _REJECTED)
            styles.append(f"background:{shade}")
        elif trial:
            text = "unsupported" if trial.cause == "unsupported" else _UNTIMED.get(trial.status, "")
            styles += [f"background:{_REJECTED}"] * (trial.status == "rejected")
        return f'<td style="{";".join(styles)}">{text}</td>' if styles else f"<td>{text}</td>"

    def legend(self, origin: str) -> str:
        """`origin` says where the times come from, such as "recorded on an H100"."""
        if not self.trials:
            return ""
        parts = [f"{count(len(self._rows), 'config')}."]
        if any(self._best.values()):
            texts = [f"≤{most:g}x" if most < math.inf else "slower" for most in _SHADES]
            pairs = zip(texts, _SHADES.values(), strict=True)
            scale = "".join(f'<span style="padding:0 5px;background:{shade}">{text}</span>' for text, shade in pairs)
            parts += [f"Microseconds {escape(origin)}.", "★ best (the incumbent wins a tie)", scale]
        parts.append('<span style="padding:0 5px;border:2px solid #38d">chosen</span>')
        return f'<div class="wb-legend" style="font-size:85%">{" ".join(parts)}</div>'


def rejections(trials: list[Trial]) -> str:
    """List the rejected configs as HTML, grouped by cause."""
    pages = []
    for cause, alike in rejected_by_cause(trials).items():
        lines = [f"{t.impl}({label(t.config)}): {t.reason}" for t in alike[:_MAX_REJECTIONS]]
        more = f"and {len(alike) - len(lines)} more" if len(lines) < len(alike) else ""
        pages.append(Page(f"{cause}: {count(len(alike), 'config')}", [*lines, more]))
    return "".join(page.html() for page in pages)

"""A headline, tables and notes, as plain text, HTML or Markdown. All text is escaped here."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ..declaring import label

Table = list[dict[str, str]]

_CELL = "padding:2px 8px;white-space:pre-wrap;text-align:"


class Small(str):
    """Text for the small print: conditions and provenance."""


@dataclass
class Page:
    """A headline and blocks of text or tables. nbval compares the headline, so it holds a verdict and never a time."""

    headline: str
    blocks: list[str | Table] = field(default_factory=list)

    def text(self) -> str:
        return "\n".join([self.headline, *(b if isinstance(b, str) else _text_table(b) for b in self.blocks if b)])

    def html(self) -> str:
        blocks = [_html_text(block) if isinstance(block, str) else _html_table(block) for block in self.blocks if block]
        return f"<div><b>{escape(self.headline)}</b>{''.join(blocks)}</div>"

    def markdown(self) -> str:
        blocks = [_markdown_text(b) if isinstance(b, str) else _markdown_table(b) for b in self.blocks if b]
        return "\n\n".join([f"**{_markdown_text(self.headline)}**", *blocks]) + "\n"


def _markdown_text(text: str) -> str:
    # An underscore inside a word needs no escape.
    return re.sub(r"[\\`*|<>\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _markdown_table(rows: Table) -> str:
    rule = ["---:" if _is_numeric(rows, column) else "---" for column in rows[0]]
    lines: list[Iterable[str]] = [
        map(_markdown_text, rows[0]),
        rule,
        *(map(_markdown_text, row.values()) for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _html_text(text: str) -> str:
    # Multi-line text is source code or an error map, whose columns must line up.
    font = ";font-family:monospace" if "\n" in text else ""
    font += ";font-size:85%;opacity:.75" if isinstance(text, Small) else ""
    return f'<div style="white-space:pre-wrap{font}">{escape(text)}</div>'


def _is_numeric(rows: Table, column: str) -> bool:
    return all(not row[column] or row[column].replace(".", "").replace(",", "").rstrip("x").isdigit() for row in rows)


def _text_table(rows: Table) -> str:
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    pad = {column: str.rjust if _is_numeric(rows, column) else str.ljust for column in widths}
    lines = [{column: column for column in widths}, *rows]
    return "\n".join("  " + "  ".join(pad[c](line[c], width) for c, width in widths.items()).rstrip() for line in lines)


def _html_table(rows: Table) -> str:
    styles = {column: _CELL + ("right" if _is_numeric(rows, column) else "left") for column in rows[0]}

    def line(tag: str, cells: Mapping[str, str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{styles[c]}">{escape(cells[c])}</{tag}>' for c in styles) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    head = line("th", {column: column for column in styles})
    return f'<table style="margin:6px 0;table-layout:auto"><thead>{head}</thead><tbody>{body}</tbody></table>'


def split_parameters(cases: Iterable[Mapping[str, Any]]) -> tuple[list[str], str]:
    """The names of the parameters that vary, and a label for those that do not."""
    listed = list(cases)
    names = dict.fromkeys(name for case in listed for name in case)
    varying = [name for name in names if any(case.get(name) != listed[0].get(name) for case in listed)]
    return varying, label({name: listed[0][name] for name in names if name not in varying})


def microseconds(us: float) -> str:
    return f"{us:.2f}" if us < 100 else f"{us:,.0f}" if us >= 1000 else f"{us:.1f}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

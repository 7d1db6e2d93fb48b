"""Source lines with their instruction counts. Each line expands to show its IR, PTX and SASS."""

import itertools
from collections.abc import Iterator
from html import escape

from ..disassembly import Assembly, Kernel, Line
from ._code import highlighted
from ._strips import small_print

NO_LINE = "(no source line)"

_CODE = "font-family:monospace;font-size:12px;line-height:1.5;white-space:pre;overflow-x:auto"
_COLUMN = "width:100%;max-height:27em;overflow:auto;margin:4px 8px"
_MAX_HTML_LENGTH = 36_000  # a saved notebook has to store it
_INSTRUCTION_LIMITS = (None, 128, 64, 32, 16, 8, 4)
_MAX_ROWS = 400
_GAP = 4  # up to this many lines without code are shown between two that have code
_TITLES = {"ir": "Triton IR", "ptx": "PTX", "sass": "SASS"}


def source_text(assembly: Assembly, kernels: list[Kernel]) -> str:
    text = []
    for title, _, lines in _files(assembly, kernels):
        text += ["", f"  line  SASS  {title}"]
        for line in lines:
            text.append("   ..." if line is None else f"{_margin(line)}{line.text if line.file else NO_LINE}".rstrip())
            if line and assembly._is_excerpt:
                text += [f"{form:>18}  {each}" for form in assembly._forms for each in getattr(line, form)]
    return "\n".join(text)


def source_html(assembly: Assembly, kernels: list[Kernel]) -> str:
    rows: list[tuple[str, Line | None]] = []
    for title, kernel, lines in _files(assembly, kernels):
        heading = f'<div style="margin-top:6px;background:rgba(128,128,128,.18)">    line  SASS  <b>{escape(title)}</b>'
        rows.append((f"{heading}</div>", None))
        source = kernel.sources.get(next(line.file for line in lines if line), {})
        language = "python" if kernel.language == "triton" else "cuda"
        coloured = dict(zip(source, highlighted(list(source.values()), language), strict=True))
        for line in lines:
            if line is None:
                rows.append(('<div style="color:#888">     ...</div>', None))
            else:
                rows.append((_margin(line) + coloured.get(line.number, "" if line.file else NO_LINE), line))
    for limit in _INSTRUCTION_LIMITS:
        body = "".join(_row(assembly, html, line, limit) if line else html for html, line in rows[:_MAX_ROWS])
        if len(body) <= _MAX_HTML_LENGTH:
            break
    notes = [] if assembly._is_excerpt else ["Click a line for its instructions."]
    lengths = [len(getattr(line, form)) for _, line in rows if line for form in assembly._forms]
    if limit and max(lengths) > limit:
        notes.append(f"Lists are cut at {limit} instructions.")
    if len(rows) > _MAX_ROWS:
        notes.append(f"The last {len(rows) - _MAX_ROWS} rows are left out.")
    if limit:
        notes.append('.at("text") shows fewer lines with longer lists, and print() of that shows everything.')
    return f'<div style="{_CODE}">{body}</div>{small_print(" ".join(notes))}'


def _files(assembly: Assembly, kernels: list[Kernel]) -> Iterator[tuple[str, Kernel, list[Line | None]]]:
    """Yield each file's title, kernel and rows. A row of None stands for skipped lines."""
    for kernel in kernels:
        for file, group in itertools.groupby(kernel.lines, lambda line: line.file):
            rows: list[Line | None] = []
            last = None
            for line in group:
                between = range(line.number if last is None else last + 1, line.number)
                if len(between) > (0 if assembly._is_excerpt else _GAP):
                    rows.append(None)
                else:
                    rows += [Line(file, n, kernel.sources[file].get(n, ""), (), (), ()) for n in between]
                rows.append(line)
                last = line.number
            title = file or "added by the compiler"
            yield f"{kernel.name}: {title}" if len(kernels) > 1 else title, kernel, rows


def _margin(line: Line) -> str:
    return f"{line.number or '':>6}{len(line.sass) or '':>6}  "


def _row(assembly: Assembly, html: str, line: Line, limit: int | None) -> str:
    forms = [form for form in assembly._forms if getattr(line, form)]
    if not forms:
        return f"<div>  {html}</div>"
    columns = []
    for form in forms:
        instructions = getattr(line, form)
        shown = escape("\n".join(instructions[:limit]), quote=False)
        rest = f"\n<i>... {len(instructions) - limit} more</i>" if limit and len(instructions) > limit else ""
        columns.append(f'<div style="{_COLUMN}"><b>{_TITLES[form]}</b>\n{shown}{rest}</div>')
    # The browser's own marker has no fixed width, and would misalign these lines with the others.
    return (
        f"<details{' open' if assembly._is_excerpt else ''}>"
        f'<summary style="display:block;cursor:pointer">▸ {html}</summary>'
        f'<div style="display:flex;background:rgba(128,128,128,.1)">{"".join(columns)}</div></details>'
    )

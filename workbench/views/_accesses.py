"""Maps of the tensor elements that a program has loaded, stored or masked off."""

from html import escape

import numpy as np

from serving_kernels.tooling import cdiv, span

from ..stepping import Access, Layout, Trace
from ._strips import MUTED, strip

_MAX_ROWS, _MAX_COLUMNS, _PIXELS = 16, 128, 640
# If a cell covers several elements or accesses, it takes the colour that comes latest here.
_COLOURS = {"untouched": "#8882", "masked off": "#eb0", "loaded": "#38d", "stored": "#2a6", "updated": "#a6d"}
_STATES = {"load": 2, "store": 3, "update": 4}
_FAULT_COLOUR = "#e33"


def locate(layout: Layout, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each offset's row and column in the tensor viewed as a matrix, and whether it is an element at all."""
    shape, rest = layout.shape or (1,), offsets.ravel()
    strides, index = layout.strides or (1,), [np.zeros_like(rest)] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
        if strides[axis] and shape[axis] > 1:
            index[axis] = np.clip(rest // strides[axis], 0, shape[axis] - 1)
            rest = rest - index[axis] * strides[axis]
    rows = np.zeros_like(rest)
    for axis in range(len(shape) - 1):
        rows = rows * shape[axis] + index[axis]
    return rows, index[-1], (rest == 0) & (0 not in shape)


def faulting_access(trace: Trace) -> Access | None:
    return trace.steps[-1].accesses[-1] if (trace.fault or "").startswith("out of bounds") else None


def _outside(access: Access, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The offsets that are not masked off and lie before the tensor's start, and those past its end."""
    active = access.offsets[access.mask]
    return active[active < 0], active[active >= span(layout.shape, layout.strides)]


def summary(access: Access, layout: Layout | None) -> str:
    active = access.offsets[access.mask]
    text = f"{access.kind}s {active.size} of {access.tensor}"
    if layout is None:
        return text
    outside = sum(offsets.size for offsets in _outside(access, layout))
    between = int((~locate(layout, active)[2]).sum()) - outside
    counts = {"masked off": int((~access.mask).sum()), "between its rows": between, "outside it": outside}
    return ", ".join([text, *(f"{n} {place}" for place, n in counts.items() if n)])


class AccessMap:
    """The map of one tensor. At every step it shows the same rows and columns: those that the program touches."""

    def __init__(self, trace: Trace, name: str) -> None:
        self._name, self._layout = name, trace.tensors[name]
        self._faulting = faulting_access(trace)
        self._accesses = [
            (position, access, *locate(self._layout, access.offsets))
            for position, step in enumerate(trace.steps)
            for access in step.accesses
            if access.tensor == name
        ]
        shape = self._layout.shape or (1,)
        height, width = int(np.prod(shape[:-1])), shape[-1]
        parts = [(*location, access.mask.ravel()) for _, access, *location in self._accesses]
        rows, columns, is_element, mask = map(np.concatenate, zip(*parts, strict=True))
        rows, columns, live = rows[is_element], columns[is_element], rows[is_element & mask]
        wanted = np.arange(height) if height <= _MAX_ROWS else np.unique(rows)
        wanted = np.unique(live) if len(wanted) > _MAX_ROWS and live.size else wanted
        self._rows, self._rows_left_out = wanted[:_MAX_ROWS], max(0, len(wanted) - _MAX_ROWS)
        self._start, self._end = 0, width
        if columns.size and width > _MAX_COLUMNS and 4 * (np.ptp(columns) + 1) < width:
            self._start, self._end = int(columns.min()), int(columns.max()) + 1
        self._bin = max(1, cdiv(self._end - self._start, _MAX_COLUMNS))

    def html(self, position: int, everything: bool) -> str:
        """Draw this step's accesses in strong colours and earlier ones in faint, or with `everything` all in strong."""
        cells = np.zeros((2, len(self._rows), cdiv(self._end - self._start, self._bin)), int)
        has_stray_address, before, after = False, "", ""
        pixels = min(16, _PIXELS // max(1, cells.shape[2]))
        for at, access, rows, columns, is_element in self._accesses:
            if at <= position:
                mask, shown = access.mask.ravel(), is_element & np.isin(rows, self._rows)
                places = np.searchsorted(self._rows, rows[shown]), (columns[shown] - self._start) // self._bin
                # The faulting access was never made, so its valid elements are faint.
                is_strong = (everything or at == position) and access is not self._faulting
                np.maximum.at(cells[int(is_strong)], places, np.where(mask, _STATES[access.kind], 1)[shown])
                if access is self._faulting:
                    early, late = _outside(access, self._layout)
                    before, after = (
                        _fault_row(early, "before its start", pixels),
                        _fault_row(late, "past its end", pixels),
                    )
                else:
                    has_stray_address |= bool((mask & ~is_element).any())
        strong = np.array(list(_COLOURS.values()))
        faint = np.array([strong[0], *(f"{colour}5" for colour in strong[1:])])
        colours = np.where(cells[1] > 0, strong[cells[1]], faint[cells[0]])
        lines = [_row(self._label(row), strip(own, pixels)) for row, own in zip(self._rows, colours, strict=True)]
        title = f"<b>{escape(self._name)}</b> <span {MUTED}>{self._caption()}</span>"
        if has_stray_address:
            title += " <b>and addresses that are none of its elements</b>"
        return f'<div style="margin:6px 20px 0 0">{title}{before}{"".join(lines)}{after}</div>'

    def _label(self, row: int) -> str:
        leading = self._layout.shape[:-1]
        return f"[{','.join(map(str, np.unravel_index(row, leading)))}]" if leading else ""

    def _caption(self) -> str:
        parts = [f"{self._layout.dtype} {list(self._layout.shape)}"]
        if (self._end - self._start,) != (self._layout.shape or (1,))[-1:]:
            parts.append(f"columns {self._start} to {self._end - 1}")
        parts += [f"{self._bin} columns a cell"] * (self._bin > 1)
        parts += [f"{self._rows_left_out} more rows not drawn"] * (self._rows_left_out > 0)
        return ", ".join(parts)


def _row(label: str, cells: str) -> str:
    return f'<div style="display:flex;line-height:14px"><div style="width:72px;color:#888">{label}</div>{cells}</div>'


def _fault_row(offsets: np.ndarray, place: str, pixels: int) -> str:
    """A cell for each element that is out of bounds, as far as they fit, with their offsets below."""
    if not (offsets := np.unique(offsets)).size:
        return ""
    first, last = offsets[0], offsets[-1]
    which = f"element {first} is" if first == last else f"{offsets.size} elements, from {first} to {last}, are"
    cells = strip([_FAULT_COLOUR] * min(offsets.size, _PIXELS // pixels), pixels)
    return _row("outside", cells) + _row("", f'<span style="color:{_FAULT_COLOUR}">{which} {place}</span>')


def legend(trace: Trace) -> str:
    has_fault = faulting_access(trace) is not None
    colours = _COLOURS | ({"out of bounds": _FAULT_COLOUR} if has_fault else {})
    keys = [f'<span style="background:{colour}">&emsp;</span> {name}' for name, colour in colours.items()]
    faint = "at an earlier step" + ", or stopped by the fault" * has_fault
    return f'<div style="margin-top:6px;color:#888">{" &nbsp; ".join(keys)} &nbsp; (faint: {faint})</div>'

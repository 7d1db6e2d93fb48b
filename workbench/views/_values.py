"""Show a kernel's variable as a line of text, a small table or a heat map."""

from html import escape
from typing import Any

import numpy as np

from serving_kernels.tooling import cdiv

from ..stepping import Pointers
from ._strips import MUTED, strip

_MAX_IN_TABLE = 8, 16
_MAX_IN_MAP = 16, 64
_MIXED = "#eb0"  # a patch of a mask that is partly true


def _number(value: Any) -> str:
    if isinstance(value, np.bool_):
        return "TF"[not value]
    if isinstance(value, np.floating):
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e8 else f"{value:.4g}"
    return str(value)


def brief(value: Any, limit: int = 6) -> str:
    if isinstance(value, Pointers):
        is_start = not value.offsets.ndim and not value.offsets
        return value.tensor if is_start else f"{value.tensor} + {brief(value.offsets, limit)}"
    if not isinstance(value, np.ndarray):
        return repr(value)
    if not value.ndim:
        return str(value[()]) if value.dtype == bool else _number(value[()])
    flat = value.ravel()
    shown = [*map(_number, flat)] if flat.size <= limit else [*map(_number, flat[: limit - 2]), "…", _number(flat[-1])]
    return f"[{', '.join(shown)}]"


def is_block(value: Any) -> bool:
    return np.ndim(value.offsets if isinstance(value, Pointers) else value) > 0


def block_html(name: str, value: Any, dtype: str | None) -> str:
    array = value.offsets if isinstance(value, Pointers) else value
    kind = f"offsets into {value.tensor}" if isinstance(value, Pointers) else dtype
    matrix = array.reshape(-1, array.shape[-1])
    matrix = matrix.T if matrix.shape[1] == 1 else matrix
    is_small = all(np.less_equal(matrix.shape, _MAX_IN_TABLE))
    facts = f"{kind} {list(array.shape)}" + ("" if is_small else f", {_summary(array)}")
    body = _table(matrix) if is_small else f"{_heat_map(matrix)}<div>{escape(brief(array, 10))}</div>"
    return f'<div style="margin-bottom:6px"><b>{escape(name)}</b> <span {MUTED}>{escape(facts)}</span>{body}</div>'


def _summary(array: np.ndarray) -> str:
    if array.dtype == bool:
        return f"{array.sum()} true"
    finite = array[np.isfinite(array)]
    parts = [f"{_number(finite.min())} to {_number(finite.max())}"] if finite.size else []
    return ", ".join(parts + [f"{array.size - finite.size} not finite"] * (finite.size < array.size))


def _colours(matrix: np.ndarray) -> np.ndarray:
    """Blue above zero and orange below, in six strengths. NaN and infinities are purple."""
    values = matrix.astype(np.float64)
    finite = np.isfinite(values)
    values = np.where(finite, values, 0)
    low, high = values[finite].min(initial=np.inf), values[finite].max(initial=-np.inf)
    if matrix.dtype != bool and 0 < low < high:
        values = np.where(finite, values - low, 0)  # offsets are far from zero but close to each other
    strength = np.ceil(5 * np.abs(values) / (np.abs(values).max() or 1)).astype(int)
    colours = np.char.add(np.where(values < 0, "#e71", "#38d"), np.array(list("124689"))[strength])
    return np.where(finite, colours, "#c4c9")


def _table(matrix: np.ndarray) -> str:
    width = max(len(_number(value)) for value in matrix.flat) + 1
    rows = []
    for row, colours in zip(matrix, _colours(matrix), strict=True):
        cells = zip(map(_number, row), colours, strict=True)
        rows.append("".join(f'<span style="background:{colour}">{text:>{width}} </span>' for text, colour in cells))
    return f'<div style="white-space:pre;overflow-x:auto">{"<br>".join(rows)}</div>'


def _heat_map(matrix: np.ndarray) -> str:
    high, wide = (cdiv(size, limit) for size, limit in zip(matrix.shape, _MAX_IN_MAP, strict=True))
    padded = np.pad(matrix, [(0, -size % by) for size, by in zip(matrix.shape, (high, wide), strict=True)], "edge")
    rows = len(padded) // high
    patches = padded.reshape(rows, high, -1, wide).swapaxes(1, 2).reshape(rows, -1, high * wide)
    # Each patch shows its extreme, so that one NaN or one outlier among many is not averaged away.
    extreme = np.abs(patches.astype(np.float64)).argmax(2)
    colours = _colours(np.take_along_axis(patches, extreme[..., None], 2)[..., 0])
    if matrix.dtype == bool:
        colours = np.where(patches.any(2) & ~patches.all(2), _MIXED, colours)
    return "".join(f"<div>{strip(row, 384 // len(row))}</div>" for row in colours)

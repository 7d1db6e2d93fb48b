"""The layout of a message: one token on its way to one rank, as a row of int32 words.

Everything that the rank needs is in the one row, so a dispatch takes a single all-to-all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..moe.experts import FP8, SCALE_BLOCK
from ..runtime.sizes import SECTOR_BYTES, cdiv

_SECTOR_WORDS = SECTOR_BYTES // 4


class Layout(NamedTuple):
    """The token's values start the row. The other parts start at the given word."""

    width: int  # of the token
    top_k: int
    fp8: bool
    scales: int
    weights: int
    ids: int
    words: int  # of the whole row


def layout_of(width: int, top_k: int, dtype: torch.dtype, fp8: bool) -> Layout:
    scales = cdiv(width * (1 if fp8 else dtype.itemsize), 4)
    weights = scales + (cdiv(width, SCALE_BLOCK) if fp8 else 0)
    words = cdiv(weights + 2 * top_k, _SECTOR_WORDS) * _SECTOR_WORDS
    return Layout(width, top_k, fp8, scales, weights, weights + top_k, words)


class Parts(NamedTuple):
    values: Tensor
    scales: Tensor
    weights: Tensor
    ids: Tensor


def parts_of(messages: Tensor, layout: Layout, dtype: torch.dtype) -> Parts:
    """Views of `messages`, whose tokens were of `dtype` before they were packed."""
    floats = messages.view(torch.float32)
    return Parts(
        messages.view(FP8 if layout.fp8 else dtype)[:, : layout.width],
        floats[:, layout.scales : layout.weights],
        floats[:, layout.weights : layout.ids],
        messages[:, layout.ids : layout.ids + layout.top_k],
    )

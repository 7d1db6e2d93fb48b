"""The masks along a speculative draft: walk each matcher through its draft tokens, and then take them back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import xgrammar

from ..runtime import arguments as check
from ._mask import Buffer

# Takes matchers, a bitmask, and the row of it that each matcher fills.
Filler = Callable[[list[xgrammar.GrammarMatcher], torch.Tensor, list[int]], None]


def checked_drafts(drafts: Any, max_draft: int, vocab_size: int) -> list[list[int]]:
    rows = drafts.tolist() if hasattr(drafts, "tolist") else drafts
    if not isinstance(rows, Sequence) or not all(isinstance(row, Sequence) for row in rows):
        raise TypeError("drafts must be a list of lists of token ids, or a tensor [rows, length]")
    for i, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"drafts[{i}] has {len(row)} tokens but drafts[0] has {len(rows[0])}: pad with -1")
        if len(row) > max_draft:
            raise ValueError(f"drafts has {len(row)} tokens a row but the batch's max_draft is {max_draft}")
    bound = "an id in the vocabulary or -1"
    return [
        [check.integer(f"drafts[{i}][{j}]", token, -1, vocab_size - 1, bound) for j, token in enumerate(row)]
        for i, row in enumerate(rows)
    ]


def fill_along_drafts(
    buffer: Buffer, matchers: dict[int, xgrammar.GrammarMatcher], drafts: list[list[int]], fill: Filler
) -> None:
    """Fill a row of `buffer` for each position that a row of the batch can reach. The matchers end as they began."""
    length, words = len(drafts[0]) if drafts else 0, buffer.bitmask.numpy()
    walking, accepted, filled = list(matchers), dict.fromkeys(matchers, 0), []

    def advances(row: int, position: int) -> bool:
        # The mask is read first, because xgrammar logs a warning for some of the tokens that it refuses.
        token = drafts[row][position]
        if token < 0 or not words[row * (length + 1) + position, token // 32] >> token % 32 & 1:
            return False
        is_accepted = matchers[row].accept_token(token)
        accepted[row] += is_accepted
        return is_accepted and not matchers[row].is_terminated()

    try:
        for position in range(length + 1):
            filled += (places := [row * (length + 1) + position for row in walking])
            fill([matchers[row] for row in walking], buffer.bitmask, places)
            walking = [row for row in walking if position < length and advances(row, position)]
    finally:
        buffer.set_rows(sorted(filled))
        for row, count in accepted.items():
            matchers[row].rollback(count)

"""The grammar matchers of a batch of requests, and the token bitmask that they share."""

import functools
import os
import time
from collections.abc import Sequence

import torch
import xgrammar

from ..runtime import arguments as check
from ..runtime.sizes import cdiv
from ..sampling import sample
from ._draft import checked_drafts, fill_along_drafts
from ._mask import CpuMask, GpuMask
from ._vocabulary import check_size
from .bitmask import apply_bitmask

# xgrammar starts new threads at each step, and starting one costs about as much as filling this many simple rows.
_ROWS_PER_THREAD = 8


class GrammarBatch:
    """Holds a grammar matcher for each constrained row of a batch, and masks the batch's logits in one launch.

    Every row starts out free (without a matcher). `vocab_size` must be that of the matchers, such as
    `GrammarCache.vocab_size`, and `device` that of the logits. The host waits for a GPU only when `max_pending`
    uploads are still queued. Up to `max_threads` threads fill the mask. Use a batch from one thread at a time.
    `max_draft` is the most tokens that a row of `fill_draft` may have.
    """

    def __init__(
        self,
        max_rows: int,
        vocab_size: int,
        *,
        device: torch.device | str = "cpu",
        max_pending: int = 8,
        max_threads: int = 8,
        max_draft: int = 0,
    ) -> None:
        max_rows = check.integer("max_rows", max_rows, 1)
        max_pending = check.integer("max_pending", max_pending, 1)
        self._vocab_size = check.integer("vocab_size", vocab_size, 1)
        self._max_threads = min(check.integer("max_threads", max_threads, 1), len(os.sched_getaffinity(0)))
        self._batch_matcher = functools.cache(xgrammar.BatchGrammarMatcher)  # one for each number of threads
        self._matchers: list[xgrammar.GrammarMatcher | None] = [None] * max_rows
        self._max_draft = check.integer("max_draft", max_draft, 0)
        words, place = cdiv(self._vocab_size, 32), _device(device)

        def new_mask(rows: int) -> CpuMask | GpuMask:
            return CpuMask(rows, words) if place.type == "cpu" else GpuMask(rows, words, place, max_pending)

        self._mask = new_mask(max_rows)
        self._draft_mask = new_mask(max_rows * (self._max_draft + 1)) if self._max_draft else self._mask
        self._scratch = torch.empty(1, words, dtype=torch.int32, device="cpu")

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the mask covers."""
        return self._vocab_size

    @property
    def bitmask(self) -> torch.Tensor:
        """The mask: int32 [max_rows, words], at a fixed device address. Free and finished rows are all ones."""
        return self._mask.buffer.bitmask

    @property
    def indices(self) -> torch.Tensor:
        """The rows to mask: int32 [max_rows], at a fixed device address. Entry i is i if constrained, or else -1."""
        return self._mask.buffer.indices

    def join(self, row: int, matcher: xgrammar.GrammarMatcher | None) -> None:
        """Put a request's matcher in a free row. With None, the request has no grammar and the row stays free."""
        if self._matcher(row) is not None:
            raise ValueError(f"row {row} is taken; its request must leave first")
        if matcher is None:
            return
        if not isinstance(matcher, xgrammar.GrammarMatcher):
            raise TypeError(f"matcher is {type(matcher).__name__} but must be an xgrammar.GrammarMatcher or None")
        if rows := [i for i, other in enumerate(self._matchers) if other is matcher]:
            raise ValueError(f"matcher is already in row {rows[0]}, but each request needs its own")
        self._check_vocabulary(matcher)
        self._matchers[row] = matcher

    def leave(self, row: int) -> xgrammar.GrammarMatcher | None:
        """Free a row and return its matcher, which keeps its state and can join another row."""
        matcher = self._matcher(row)
        self._matchers[row] = None
        return matcher

    def accept(self, row: int, token: int) -> None:
        """Advance a row by one token, or raise ValueError and change nothing. A free row accepts any token."""
        matcher = self._matcher(row)
        if matcher is None:
            return
        # xgrammar would keep only the low 32 bits.
        token = check.integer("token", token, 0, self._vocab_size - 1, "an id in the vocabulary")
        if matcher.is_terminated():
            raise ValueError(f"row {row} has finished and cannot take token {token}")
        if not matcher.accept_token(token):
            raise ValueError(f"the grammar of row {row} does not allow token {token} next")

    def rollback(self, row: int, tokens: int = 1) -> None:
        """Undo the last `tokens` tokens that a row accepted. The stop token counts as one."""
        matcher, tokens = self._matcher(row), check.integer("tokens", tokens, 0)
        if matcher is not None:
            try:
                matcher.rollback(tokens)
            except RuntimeError:
                raise ValueError(f"tokens is {tokens}, but row {row} has accepted fewer") from None

    def is_finished(self, row: int) -> bool:
        """Return whether the row has accepted its stop token."""
        matcher = self._matcher(row)
        return matcher is not None and matcher.is_terminated()

    def jump_forward(self, row: int) -> str:
        """Return the text that the row's grammar forces next, which may be empty. The row does not advance."""
        matcher = self._matcher(row)
        if matcher is None or matcher.is_terminated():
            return ""
        try:
            return matcher.find_jump_forward_string()
        except UnicodeDecodeError as error:  # before 0.2.9, xgrammar can stop or start inside a character
            return error.object[: error.start].decode()

    def fill(self) -> None:
        """Bring `bitmask` and `indices` up to date, on the current stream. `apply` already does this."""
        self._fill(self._constrained())

    def fill_draft(self, drafts: Sequence[Sequence[int]] | torch.Tensor) -> torch.Tensor:
        """Fill and upload the masks for every position of the speculative `drafts` [rows, length]. No row advances.

        It returns int32 [rows * (length + 1), words], at a fixed device address. Its row `i * (length + 1) + j` is the
        mask of row i after j draft tokens. The masks after a banned token, a stop token or a -1 are all ones.
        """
        tokens = checked_drafts(drafts, self._max_draft, self._vocab_size)
        matchers = {row: self._matchers[row] for row in self._constrained_among("drafts", len(tokens))}
        with self._draft_mask.writing() as buffer:
            fill_along_drafts(buffer, matchers, tokens, self._fill_rows)
        return self._draft_mask.buffer.bitmask[: sum(len(row) + 1 for row in tokens)]

    def time_rows(self) -> dict[int, float]:
        """Return the seconds that each constrained row's next mask takes to compute, slowest row first.

        Call it after a slow `fill` or `apply`, before the rows advance. It computes the masks again, one at a time,
        and changes nothing.
        """
        seconds = {}
        for row, matcher in enumerate(self._matchers):
            if matcher is not None and not matcher.is_terminated():
                start = time.perf_counter()
                matcher.fill_next_token_bitmask(self._scratch)
                seconds[row] = time.perf_counter() - start
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))

    def apply(self, logits: torch.Tensor, *, backend: str = "auto") -> None:
        """Fill the mask, upload it, and mask `logits` [rows, width] in place with one launch.

        In constrained rows, the columns past the vocabulary are banned too. Free and finished rows are not touched.
        """
        rows = self._rows_to_mask(logits)
        self._fill(rows)
        indices = self.indices[: rows[-1] + 1 if rows else 0]
        apply_bitmask(logits, self.bitmask, vocab_size=self._vocab_size, indices=indices, backend=backend)

    def sample(
        self,
        logits: torch.Tensor,
        *,
        seeds: int | torch.Tensor,
        positions: int | torch.Tensor = 0,
        temperature: float | torch.Tensor = 1.0,
        top_k: int | torch.Tensor = 0,
        top_p: float | torch.Tensor = 1.0,
        min_p: float | torch.Tensor = 0.0,
        backend: str = "auto",
    ) -> torch.Tensor:
        """Take a whole step: fill the mask, draw a token for each row of `logits`, and advance the rows by them.

        The arguments and the result are those of `sk.sample`. No row draws a column past the vocabulary, and one that
        gets -1 does not advance. If any row is constrained, the host waits for the tokens.
        """
        rows = self._rows_to_mask(logits)
        self._fill(rows)
        tokens = sample(
            logits, seeds=seeds, positions=positions, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
            bitmask=self.bitmask[: len(logits)], vocab_size=self._vocab_size, backend=backend,
        )  # fmt: skip
        drawn = tokens.tolist() if rows else []
        for row in rows:
            if drawn[row] >= 0:
                self.accept(row, drawn[row])
        return tokens

    def _rows_to_mask(self, logits: torch.Tensor) -> list[int]:
        check.tensor("logits", logits, check.FLOATS, (2,))
        count, width = logits.shape
        if logits.device != self.bitmask.device:
            raise ValueError(f"logits is on {logits.device} but the batch is on {self.bitmask.device}")
        if width < self._vocab_size:
            raise ValueError(f"logits has {width} columns but the vocabulary has {self._vocab_size} tokens")
        return self._constrained_among("logits", count)

    def _constrained_among(self, name: str, count: int) -> list[int]:
        """The constrained rows, all of which must be among the `count` rows of the argument `name`."""
        rows = self._constrained()
        if count > len(self._matchers):
            raise ValueError(f"{name} has {count} rows but max_rows is {len(self._matchers)}")
        if rows and rows[-1] >= count:
            raise ValueError(f"{name} has {count} rows but row {rows[-1]} has a grammar")
        return rows

    def _matcher(self, row: int) -> xgrammar.GrammarMatcher | None:
        return self._matchers[check.integer("row", row, 0, len(self._matchers) - 1, "a row of the batch")]

    def _constrained(self) -> list[int]:
        # This is recomputed at each step, since callers may advance a matcher directly.
        return [i for i, matcher in enumerate(self._matchers) if matcher is not None and not matcher.is_terminated()]

    def _fill(self, rows: list[int]) -> None:
        with self._mask.writing() as buffer:
            buffer.set_rows(rows)
            self._fill_rows([self._matchers[row] for row in rows], buffer.bitmask, rows)

    def _fill_rows(self, matchers: list[xgrammar.GrammarMatcher], bitmask: torch.Tensor, rows: list[int]) -> None:
        if rows:
            filler = self._batch_matcher(min(self._max_threads, max(len(rows) // _ROWS_PER_THREAD, 1)))
            filler.batch_fill_next_token_bitmask(matchers, bitmask, rows)

    def _check_vocabulary(self, matcher: xgrammar.GrammarMatcher) -> None:
        """Test the matcher when it joins, since a wrong vocabulary size would fail the whole batch's next step."""
        check_size("matcher", matcher, self._vocab_size)
        if matcher.is_terminated():
            matcher = matcher.fork()
            matcher.reset()
        try:
            matcher.fill_next_token_bitmask(self._scratch)
        except RuntimeError as error:
            raise ValueError(f"matcher was not made for the vocab_size of {self._vocab_size}") from error


def _device(device: torch.device | str) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device is {device!r} but must be a CPU or a CUDA GPU") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device} but must be a CPU or a CUDA GPU")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device} but torch sees {torch.cuda.device_count()} GPUs")
    return device

"""Grammar-constrained decoding for transformers' `generate`."""

import math
import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Self

import torch
import transformers
import xgrammar

from ..runtime import arguments as check
from ._batch import GrammarBatch
from ._vocabulary import check_size

_UNSUPPORTED = "beam search and assisted decoding are not supported"
_NEVER_CALLED = (
    "a GrammarLogitsProcessor was never called, so any text that was generated with it is unconstrained: "
    'generate(cache_implementation="paged") ignores logits processors'
)


class GrammarLogitsProcessor(transformers.LogitsProcessor):
    """A logits processor that constrains one `generate` call, greedy or sampled, with a matcher or None for each row.

    It advances copies of the matchers. Pass `pad_token_id` if something else, such as `stop_strings`, can end
    a row before its grammar does. Beam search, assisted decoding and reuse for a second prompt raise ValueError.

    `generate(cache_implementation="paged")` ignores every logits processor. Put the call in a `with processor:` block,
    which raises RuntimeError if the processor was never called. Otherwise it gives a RuntimeWarning when it is freed.
    """

    supports_continuous_batching = False

    def __init__(
        self, matchers: Sequence[xgrammar.GrammarMatcher | None], vocab_size: int, *, pad_token_id: int | None = None
    ) -> None:
        if not isinstance(matchers, Sequence):
            raise TypeError(f"matchers is {type(matchers).__name__} but must be a list, with an entry for each row")
        if not matchers:
            raise ValueError("matchers is empty but needs an entry for each row")
        self._vocab_size = check.integer("vocab_size", vocab_size, 1)
        constrained = {row: matcher for row, matcher in enumerate(matchers) if matcher is not None}
        for row, matcher in constrained.items():
            if not isinstance(matcher, xgrammar.GrammarMatcher):
                raise TypeError(f"matchers[{row}] is {type(matcher).__name__} but must be a matcher or None")
            if not matcher.stop_token_ids:
                raise ValueError(f"matchers[{row}] has no stop token, so its row could never end")
            check_size(f"matchers[{row}]", matcher, self._vocab_size)
        self._rows = len(matchers)
        self._matchers = {row: matcher.fork() for row, matcher in constrained.items()}
        self._pad_token_id = None if pad_token_id is None else check.integer("pad_token_id", pad_token_id, 0)
        self._batch: GrammarBatch | None = None  # made once the device is known
        self._last_input_ids: torch.Tensor | None = None
        self._ended: dict[int, int] = {}  # row: stop token
        # transformers never touches a processor that it ignores, so that can only be reported afterwards.
        caller = sys._getframe(1)
        self._warn_if_unused = weakref.finalize(
            self, warnings.warn_explicit, _NEVER_CALLED, RuntimeWarning, caller.f_code.co_filename, caller.f_lineno
        )
        if not constrained:
            self._warn_if_unused.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._warn_if_unused.detach()
        if error_type is None and self._matchers and self._batch is None:
            raise RuntimeError(_NEVER_CALLED)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Advance each row by its last token, and return a copy of `scores` with the banned tokens set to -inf."""
        self._warn_if_unused.detach()
        self._check(input_ids, scores)
        if self._batch is None:
            self._batch = self._new_batch(scores.device)
        else:
            self._advance(self._batch, input_ids[:, -1].tolist())
        self._last_input_ids = input_ids.clone()

        # A copy, because `generate` returns the tensor that it passed in as the raw logits.
        scores = scores.clone(memory_format=torch.contiguous_format)
        self._batch.apply(scores)
        self._mask_ended_rows(self._batch, scores)
        best = scores.amax(1).tolist()
        if stuck := [row for row in self._matchers if best[row] == -math.inf]:
            raise ValueError(
                f"row {stuck[0]} has no token left: another setting, such as min_new_tokens or no_repeat_ngram_size, "
                "bans all that its grammar allows, or the vocabulary cannot spell it"
            )
        return scores

    def _check(self, input_ids: torch.Tensor, scores: torch.Tensor) -> None:
        if len(scores) != self._rows:
            raise ValueError(
                f"scores has {len(scores)} rows but matchers has {self._rows}: give an entry for each returned "
                f"sequence; {_UNSUPPORTED}"
            )
        if scores.shape[-1] < self._vocab_size:
            raise ValueError(f"scores has {scores.shape[-1]} columns but vocab_size is {self._vocab_size}")
        if self._last_input_ids is not None and not torch.equal(input_ids[:, :-1], self._last_input_ids):
            raise ValueError(
                "input_ids is not that of the last step plus one token: make a new GrammarLogitsProcessor for "
                f"each generate call; {_UNSUPPORTED}"
            )

    def _new_batch(self, device: torch.device) -> GrammarBatch:
        batch = GrammarBatch(self._rows, self._vocab_size, device=device, max_pending=1)  # every step syncs anyway
        for row, matcher in self._matchers.items():
            batch.join(row, matcher)
        return batch

    def _advance(self, batch: GrammarBatch, tokens: list[int]) -> None:
        """Advance every row by its token. If one row rejects its token, no row advances."""
        advanced, padded = [], []
        for row in self._matchers:
            if row in self._ended:
                continue
            try:
                batch.accept(row, tokens[row])
                advanced.append(row)
            except ValueError as error:
                if tokens[row] != self._pad_token_id:
                    for earlier in advanced:
                        batch.rollback(earlier)
                    raise ValueError(f"{error}; if that is padding, pass pad_token_id; {_UNSUPPORTED}") from None
                padded.append(row)
        for row in padded:
            batch.leave(row)
            self._ended[row] = self._matchers[row].stop_token_ids[0]

    def _mask_ended_rows(self, batch: GrammarBatch, scores: torch.Tensor) -> None:
        """Allow ended rows only the stop token. `generate` usually pads them, but if not they must stay constrained."""
        for row, matcher in self._matchers.items():
            if row not in self._ended and batch.is_finished(row):
                self._ended[row] = matcher.stop_token_ids[0]
        if self._ended:
            rows, stops = torch.tensor([list(self._ended), list(self._ended.values())], device=scores.device)
            scores[rows] = -math.inf
            scores[rows, stops] = 0.0

"""The specification of `masked_argmax`."""

import math

import torch

from ..bitmask.reference import banned_tokens


def masked_argmax(logits: torch.Tensor, bitmask: torch.Tensor, vocab_size: int) -> torch.Tensor:
    if not vocab_size:
        return logits.new_full((len(logits),), -1, dtype=torch.int64)
    banned = banned_tokens(bitmask, vocab_size)
    masked = logits[:, :vocab_size].masked_fill(banned, -math.inf)
    # A plain argmax could select a banned token when every allowed logit is -inf.
    is_best = ~banned & ((masked == masked.amax(1, keepdim=True)) | masked.isnan())
    return torch.where(is_best.any(1), is_best.byte().argmax(1), -1)

"""The specification of `apply_bitmask`."""

import math

import torch
import torch.nn.functional as F


def apply_bitmask(logits: torch.Tensor, bitmask: torch.Tensor, vocab_size: int, indices: torch.Tensor | None) -> None:
    logits, bitmask = torch.atleast_2d(logits, bitmask)
    rows = min(len(logits), len(bitmask))
    banned = banned_tokens(bitmask[:rows], vocab_size)
    if vocab_size < logits.shape[1]:
        banned = F.pad(banned, (0, logits.shape[1] - vocab_size), value=True)
    if indices is not None:
        banned = banned & (torch.arange(rows, device=logits.device)[:, None] == indices).any(1, keepdim=True)
    logits[:rows].masked_fill_(banned, -math.inf)


def banned_tokens(bitmask: torch.Tensor, vocab_size: int) -> torch.Tensor:
    bits = torch.arange(32, dtype=torch.int32, device=bitmask.device)
    return ((bitmask[:, :, None] >> bits) & 1 == 0).flatten(1)[:, :vocab_size]

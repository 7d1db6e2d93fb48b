"""The specification of `sample`: sort each row, cut it short, and draw from its cumulative sum."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_FP32_MAX = torch.finfo(torch.float32).max
_COLDEST, _HOTTEST = 1e-30, 1e30  # a lower temperature is greedy, and a higher one counts as this


def sample(
    logits: Tensor,
    bitmask: Tensor | None,
    vocab_size: int,
    seeds: int | Tensor,
    positions: int | Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
) -> Tensor:
    if not vocab_size:
        return logits.new_full((len(logits),), -1, dtype=torch.int64)
    weights, tokens = _kept_weights(logits, bitmask, vocab_size, temperature, top_k, top_p, min_p)
    ends = weights.cumsum(1)
    target = _uniform(_column(seeds, logits, torch.int64), _column(positions, logits, torch.int64)) * ends[:, -1:]
    place = ((ends <= target) & (ends < ends[:, -1:])).sum(1, keepdim=True)
    return torch.where(ends[:, -1] > 0, tokens.gather(1, place)[:, 0], -1)


def probabilities(
    logits: Tensor,
    bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """The distribution that `sample` draws from: float64 [rows, vocab_size], all 0 in a row with no token left."""
    vocab_size = logits.shape[1] if vocab_size is None else vocab_size
    weights, tokens = _kept_weights(logits, bitmask, vocab_size, temperature, top_k, top_p, min_p)
    return torch.zeros_like(weights).scatter_(1, tokens, weights / weights.sum(1, keepdim=True).clamp(min=1))


def masked_logits(logits: Tensor, bitmask: Tensor | None, vocab_size: int) -> Tensor:
    """In fp32, with -inf for a banned token or a NaN, and the largest finite number for +inf."""
    masked = logits[:, :vocab_size].float().nan_to_num(-math.inf, _FP32_MAX, -math.inf)
    if bitmask is None:
        return masked
    tokens = torch.arange(vocab_size, device=logits.device)
    return masked.masked_fill((bitmask[:, tokens // 32] >> (tokens % 32).int()) & 1 == 0, -math.inf)


def _kept_weights(
    logits: Tensor,
    bitmask: Tensor | None,
    vocab_size: int,
    temperature: float | Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    min_p: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's weights from the best token's 1 down, with 0 for the tokens that are cut, and the tokens' ids."""
    heat, share, least = (_column(each, logits, torch.float32).double() for each in (temperature, top_p, min_p))
    is_greedy = ~(heat >= _COLDEST)
    count = torch.where(is_greedy, 1, _column(top_k, logits, torch.int64))
    places = torch.arange(vocab_size, device=logits.device)

    ordered, tokens = masked_logits(logits, bitmask, vocab_size).sort(dim=1, descending=True, stable=True)
    weights = ((ordered.double() - ordered[:, :1]) / torch.where(is_greedy, 1, heat.clamp(max=_HOTTEST))).exp()
    weights = weights.masked_fill((ordered == -math.inf) | ((places >= count) & (count > 0)), 0)
    before = F.pad(weights.cumsum(1), (1, 0))
    is_past_top_p = (before[:, :-1] >= share * before[:, -1:]) & (share < 1) & (places > 0)
    return weights.masked_fill(is_past_top_p | (weights < least.clamp(max=1)), 0), tokens


def _column(value: float | Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype)[:, None] if isinstance(value, Tensor) else logits.new_full((1, 1), value, dtype=dtype)


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """The first number, from 0 up to 1, of the SplitMix64 stream that a seed and a position select."""
    step = 0x9E3779B97F4A7C15 - 2**64
    stream = _mixed(_mixed(seeds + step) + positions * step)
    return _shifted(_mixed(stream + step), 11).double() / 2**53


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, by: int) -> Tensor:
    """A right shift that fills with zeros, which torch does not have for 64 bits."""
    return (bits >> by) & (2 ** (64 - by) - 1)

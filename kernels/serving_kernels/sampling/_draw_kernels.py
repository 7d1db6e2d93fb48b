"""The two ways in which `sample`'s second Triton kernel draws a token. draw.cu does the same.

A mass is a sum of weights, as an int64 in which the row's best token counts 2^40.
"""

import triton
import triton.language as tl

from ..runtime.triton import from_key, to_key
from ._chunk_kernels import CHUNK, NO_LOGIT, load_chunks, units
from ._search_kernels import CAPACITY, NO_TOKEN, list_chunks, listed_tile, rank_of

_STEP = tl.constexpr(0x9E3779B97F4A7C15)
_BEST_MASS, _MASS_PER_UNIT = tl.constexpr(2.0**40), tl.constexpr(2.0**17)


@triton.jit
def _mixed(bits):
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def random_state(seed, position):
    """SplitMix64. The seed and the position select a stream of random numbers."""
    return _mixed(_mixed(seed.to(tl.uint64) + _STEP) + position.to(tl.uint64) * _STEP)


@triton.jit
def _random_below(total, state):
    """The stream's next number, scaled to [0, total), and its next state."""
    return tl.umulhi(_mixed(state + _STEP), total.to(tl.uint64)).to(tl.int64), state + _STEP


@triton.jit
def _draw(masses, items, state):
    """Draw one of the int64 `items` in proportion to its mass."""
    ends = tl.cumsum(masses, 0)
    target, state = _random_below(tl.sum(masses), state)
    return tl.max(tl.where((ends - masses <= target) & (target < ends), items, NO_TOKEN)), state


@triton.jit
def _weight(ranks, top, scale):
    return tl.exp2((from_key((ranks >> 32).to(tl.int32)) - top) * scale)


@triton.jit
def _top_p_mass(total, top_p):
    """Top-p keeps a token if the better ones weigh less than this. It always keeps the best."""
    return tl.maximum(total.to(tl.float64) * top_p.to(tl.float64), 1.0)


@triton.jit
def sort_in_place(candidates, count):
    """Sort the first `count` ranks, best first. There are few, so each one counts those that beat it."""
    own = tl.arange(0, CAPACITY)
    ranks, places, start = tl.load(candidates + own, own < count, other=NO_TOKEN), tl.zeros_like(own), 0
    while start < count:
        others = start + tl.arange(0, 16)
        rivals = tl.load(candidates + others, others < count, other=NO_TOKEN)
        places, start = places + tl.sum((rivals[None, :] > ranks[:, None]).to(tl.int32), 1), start + 16
    tl.debug_barrier()
    tl.store(candidates + places, ranks, own < count)
    tl.debug_barrier()


@triton.jit
def draw_from_sorted(candidates, count, top, scale, top_p, min_p, state, SHORT_K: tl.constexpr):
    ranks = tl.load(candidates + tl.arange(0, SHORT_K), tl.arange(0, SHORT_K) < count, other=NO_TOKEN)
    weights = _weight(ranks, top, scale)
    masses = (weights * _BEST_MASS).to(tl.int64)
    before = tl.cumsum(masses, 0) - masses
    is_kept = (before.to(tl.float64) < _top_p_mass(tl.sum(masses), top_p)) & (weights >= min_p)
    return _draw(tl.where(is_kept, masses, 0), ranks, state)[0]


@triton.jit
def _sums_from(
    row, words, listed, sums, is_wanted, floor, scale, VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    """Sum the wanted chunks again, over the tokens from the rank `floor` up."""
    count, start = list_chunks(listed, is_wanted), 0
    while start < count:
        chunks, logits, ranks = listed_tile(row, words, listed, start, count, VOCAB, WIDTH, TILE)
        kept = units(tl.where(ranks >= floor, logits, NO_LOGIT), tl.max(logits, 1)[:, None], scale)
        tl.store(sums + chunks, tl.sum(kept, 1), chunks * CHUNK < VOCAB)
        start += TILE
    tl.debug_barrier()


@triton.jit
def _draw_in_chunk(row, words, chunk, floor, scale, state, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    logits = tl.reshape(load_chunks(row, words, chunk + tl.arange(0, 1), VOCAB, WIDTH), (CHUNK,))
    ranks = rank_of(to_key(logits), chunk * CHUNK + tl.arange(0, CHUNK))
    return _draw(tl.where(ranks >= floor, units(logits, tl.max(logits), scale), 0).to(tl.int64), ranks, state)


@triton.jit
def draw_by_rejection(
    row, words, listed, sums, best_ranks, floor, has_sums, top, scale, top_p, min_p, state,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Draw a chunk and then a token in it, among the tokens from the rank `floor` up.

    If a filter cuts that token it cuts all worse ones too, so the next round draws among the better ones alone.
    The best token is never cut, so the rounds end.
    """
    chunks, weights = tl.arange(0, best_ranks.shape[0]), _weight(best_ranks, top, scale)
    drawn, limit, is_kept = floor, tl.zeros((), tl.float64), floor != floor
    while is_kept == 0:
        is_first = limit == 0
        is_wanted = (best_ranks >= floor) & (is_first | (weights >= min_p))
        if (is_first & has_sums) == 0:
            _sums_from(row, words, listed, sums, is_wanted, floor, scale, VOCAB, WIDTH, TILE)
        masses = (tl.load(sums + chunks, is_wanted, other=0).to(tl.float32) * weights * _MASS_PER_UNIT).to(tl.int64)
        total = tl.sum(masses)
        limit = tl.where(is_first, _top_p_mass(total, top_p), limit)
        is_kept = (is_first == 0) & (_weight(drawn, top, scale) >= min_p) & (total.to(tl.float64) < limit)
        if is_kept == 0:
            chunk, state = _draw(masses, chunks.to(tl.int64), state)
            drawn, state = _draw_in_chunk(row, words, chunk.to(tl.int32), floor, scale, state, VOCAB, WIDTH)
            floor = drawn + 1
            # The better tokens weigh no more than the chunks that can hold one, which often settles it without a read.
            at_most = tl.sum(tl.where(best_ranks >= floor, masses, 0)).to(tl.float64)
            is_kept = (_weight(drawn, top, scale) >= min_p) & ((top_p == 1) | (at_most < limit))
    return drawn

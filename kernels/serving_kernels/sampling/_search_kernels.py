"""Find a row's best tokens in Triton, rereading only the chunks that can hold one. search.cuh does the same.

A rank is an int64 that orders a row's tokens without ties: a larger logit has a larger rank, and then a lower id has.
`row` points to its logits, `words` to its mask if it has one, and `listed` to scratch memory for a list of chunks.
"""

import triton
import triton.language as tl

from ..runtime.triton import LOWEST, from_key, to_key
from . import _layout
from ._chunk_kernels import CHUNK, load_chunks

CAPACITY = tl.constexpr(_layout.CAPACITY)
LAST_ID = tl.constexpr(2**31 - 1)
ANY_TOKEN = tl.constexpr((LOWEST.value + 1) << 32)  # above the rank of -inf, and below every other
NO_TOKEN = tl.constexpr(LOWEST.value << 32)


@triton.jit
def rank_of(keys, tokens):
    return (keys.to(tl.int64) << 32) | (LAST_ID - tokens)


@triton.jit
def list_chunks(listed, is_wanted):
    """Write the wanted chunks' numbers to the list, and return how many there are."""
    ends = tl.cumsum(is_wanted.to(tl.int32), 0)
    tl.debug_barrier()  # the last list has been read
    tl.store(listed + ends - 1, tl.arange(0, is_wanted.shape[0]), is_wanted)
    tl.debug_barrier()
    return tl.max(ends)


@triton.jit
def listed_tile(row, words, listed, start, count, VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """The next TILE chunks of the list: their numbers, logits and ranks. Past the list's end they are empty."""
    places = start + tl.arange(0, TILE)
    chunks = tl.load(listed + places, places < count, other=(VOCAB + CHUNK - 1) // CHUNK)
    logits = load_chunks(row, words, chunks, VOCAB, WIDTH)
    return chunks, logits, rank_of(to_key(logits), chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :])


@triton.jit
def _probe(low, high, guess):
    """Half of all floats are near 0, so plain bisection starts slowly. `guess` is a logit to try first."""
    middle, guessed = (low >> 1) + (high >> 1) + (low & high & 1), rank_of(to_key(guess), LAST_ID)
    return tl.where((guessed > middle) & (guessed < high), guessed, middle)


@triton.jit
def _bound_from_maxima(best_ranks, k, top, ceiling):
    """A rank that at least k tokens reach, if the row has k chunks with a token."""
    worst_ranks = best_ranks - (CHUNK - 1)  # a chunk's best token may be its last
    low, high, reach = tl.full((), ANY_TOKEN, tl.int64), ceiling, tl.full((), 4.0, tl.float32)
    found = tl.sum((worst_ranks >= low).to(tl.int32))
    while (found > k + k // 4 + 4) & (low + 1 < high):
        probe = _probe(low, high, top - reach)
        count = tl.sum((worst_ranks >= probe).to(tl.int32))
        low, found = tl.where(count >= k, probe, low), tl.where(count >= k, count, found)
        high, reach = tl.where(count >= k, high, probe), reach * 2
    return low


@triton.jit
def _gather(
    row, words, listed, best_ranks, candidates, low, high, VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    """Count the tokens whose ranks are in [low, high), and write the first CAPACITY of them to `candidates`."""
    count, found, start = list_chunks(listed, best_ranks >= low), 0, 0
    while start < count:
        ranks = listed_tile(row, words, listed, start, count, VOCAB, WIDTH, TILE)[2]
        hits = ((ranks >= low) & (ranks < high)).to(tl.int32)
        per_chunk = tl.sum(hits, 1)
        if found < CAPACITY:
            places = (found + tl.cumsum(per_chunk, 0) - per_chunk)[:, None] + tl.cumsum(hits, 1) - 1
            tl.store(candidates + places, ranks, (hits == 1) & (places < CAPACITY))
        found, start = found + tl.sum(per_chunk), start + TILE
    return found


@triton.jit
def gather_around_kth(
    row,
    words,
    listed,
    best_ranks,
    candidates,
    top_key,
    k,
    is_short,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write to `candidates` a run of consecutive ranks that holds the k-th best token, if the row has that many.

    Returns the run's length, and the number of better tokens that it leaves out, which is 0 if `is_short`.
    """
    top, ceiling = from_key(top_key), rank_of(top_key + 1, LAST_ID)
    low, high = _bound_from_maxima(best_ranks, k, top, ceiling), ceiling
    # At least k tokens reach `low` (`found` of them), and fewer reach `high` (`above` of them).
    probe, found, above, reach = low, 0, 0, tl.full((), 4.0, tl.float32)
    length, left_out, is_last, is_done = 0, 0, low == high, low == high
    while is_done == 0:
        is_whole = is_short | (is_last == 0)
        length = _gather(
            row, words, listed, best_ranks, candidates, probe, tl.where(is_whole, ceiling, high), VOCAB, WIDTH, TILE
        )
        left_out = tl.where(is_whole, 0, above)
        is_enough = (length >= k) | (probe == low)
        is_done = is_last | (is_enough & ((length <= CAPACITY) | (length < k)))
        low, found = tl.where(is_enough, probe, low), tl.where(is_enough, length, found)
        high, above = tl.where(is_enough, high, probe), tl.where(is_enough, above, length)
        is_last = (found - tl.where(is_short, 0, above) <= CAPACITY) | (low + 1 >= high)
        probe, reach = tl.where(is_last, low, _probe(low, high, top - reach)), reach * 2
    tl.debug_barrier()
    return length, left_out

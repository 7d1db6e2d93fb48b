"""`sample` in Triton: one kernel sums up each chunk of a row, and a second draws the row's token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cuda import pack_width
from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.triton import LOWEST, await_previous_kernel, from_key, launch_options, to_key
from . import _layout
from ._chunk_kernels import CHUNK, load_chunks, of_row, shaping, units
from ._draw_kernels import draw_by_rejection, draw_from_sorted, random_state, sort_in_place
from ._search_kernels import ANY_TOKEN, CAPACITY, LAST_ID, gather_around_kth, rank_of

_SHORT_K = tl.constexpr(_layout.SHORT_K)
_SHAPING = ["bitmask", "bitmask_stride", "temperatures", "top_ks", "top_k"]


@triton.jit(do_not_specialize=_SHAPING)
def _summarize_chunks(
    logits, bitmask, packs_per_row, bitmask_stride, scratch, temperatures, temperature, top_ks, top_k,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (CHUNKS + TILE - 1) // TILE
    index, chunks = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * TILE + tl.arange(0, TILE)
    words = None if bitmask is None else bitmask + index * bitmask_stride
    summaries = scratch + index * 3 * CHUNKS + chunks
    await_previous_kernel(PDL)
    temperature, top_k = of_row(temperatures, temperature, index, tl.float32), of_row(top_ks, top_k, index, tl.int64)
    values = load_chunks(logits + index * packs_per_row * WIDTH, words, chunks, VOCAB, WIDTH)

    tops = tl.max(values, 1)
    tl.store(summaries, to_key(tops), chunks < CHUNKS)
    scale, k = shaping(temperature, top_k, VOCAB)
    if k == 0:
        tl.store(summaries + CHUNKS, tl.sum(units(values, tops[:, None], scale), 1), chunks < CHUNKS)


@triton.jit(do_not_specialize=[*_SHAPING, "top_ps", "min_ps", "seeds", "seed", "positions", "position"])
def _draw_tokens(
    logits, bitmask, packs_per_row, bitmask_stride, scratch, all_candidates, tokens,
    temperatures, temperature, top_ps, top_p, min_ps, min_p, top_ks, top_k, seeds, seed, positions, position,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
    SEARCHES: tl.constexpr, REJECTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    index, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    maxima, candidates = scratch + index * 3 * CHUNKS, all_candidates + index * CAPACITY
    words = None if bitmask is None else bitmask + index * bitmask_stride
    row, listed = logits + index * packs_per_row * WIDTH, maxima + 2 * CHUNKS
    await_previous_kernel(PDL)
    keys = tl.load(maxima + chunks, chunks < CHUNKS, other=LOWEST)
    temperature, top_k = of_row(temperatures, temperature, index, tl.float32), of_row(top_ks, top_k, index, tl.int64)
    top_p, min_p = of_row(top_ps, top_p, index, tl.float32), of_row(min_ps, min_p, index, tl.float32)
    state = random_state(of_row(seeds, seed, index, tl.int64), of_row(positions, position, index, tl.int64))

    scale, k = shaping(temperature, top_k, VOCAB)
    top_p, min_p = tl.where(top_p < 1, top_p, 1.0), tl.where(min_p > 0, tl.minimum(min_p, 1.0), 0.0)
    top_key, best_ranks = tl.max(keys), rank_of(keys, chunks * CHUNK)  # no token of a chunk ranks higher
    top, is_short, token = from_key(top_key), (k > 0) & (k <= _SHORT_K), tl.full((), -1, tl.int64)
    if top_key != LOWEST:
        count, floor = 0, tl.full((), ANY_TOKEN, tl.int64)
        if SEARCHES and k > 0:
            count, better = gather_around_kth(
                row, words, listed, best_ranks, candidates, top_key, k, is_short, VOCAB, WIDTH, TILE
            )
            if (is_short | (better + count >= k)) & (count <= CAPACITY):
                sort_in_place(candidates, count)
                floor = tl.load(candidates + tl.minimum(k - better, count) - 1)
        if not REJECTS or (SEARCHES and is_short):
            drawn = draw_from_sorted(candidates, tl.minimum(count, k), top, scale, top_p, min_p, state, _SHORT_K)
        else:
            drawn = draw_by_rejection(
                row,
                words,
                listed,
                maxima + CHUNKS,
                best_ranks,
                floor,
                k == 0,
                top,
                scale,
                top_p,
                min_p,
                state,
                VOCAB,
                WIDTH,
                TILE,
            )
        token = LAST_ID - (drawn & LAST_ID)
    tl.store(tokens + index, token)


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
    *,
    BLOCK: int = 1024,
    num_warps: int = 2,
    DRAW_BLOCK: int = 4096,
    DRAW_WARPS: int = 8,
    PDL: bool = True,
) -> Tensor:
    """`BLOCK` and `DRAW_BLOCK` are the logits that each kernel reads at once, with `num_warps` and `DRAW_WARPS`."""
    rows, chunks = logits.shape[0], cdiv(vocab_size, _layout.CHUNK)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    if not (rows and vocab_size):
        return tokens.fill_(-1)
    span, width, options = next_power_of_2(chunks), pack_width(logits), launch_options(PDL, logits.device)
    tile, draw_tile = (min(cdiv(block, _layout.CHUNK), span) for block in (BLOCK, DRAW_BLOCK))
    scratch = logits.new_empty((rows, 3, chunks), dtype=torch.int32)  # the chunks' maxima, their sums, and a list
    candidates = tokens.new_empty((rows, _layout.CAPACITY))
    row_arguments = logits, bitmask, logits.stride(0) // width, 0 if bitmask is None else bitmask.stride(0), scratch
    _summarize_chunks[(rows * cdiv(chunks, tile),)](
        *row_arguments,
        *_layout.pointers_and_numbers(temperature, absent=0.0), *_layout.pointers_and_numbers(top_k, absent=0),
        vocab_size, width, chunks, tile, num_warps=num_warps, **options,
    )  # fmt: skip
    _draw_tokens[(rows,)](
        *row_arguments, candidates, tokens,
        *_layout.pointers_and_numbers(temperature, top_p, min_p, absent=0.0),
        *_layout.pointers_and_numbers(top_k, seeds, positions, absent=0),
        vocab_size, width, chunks, span, draw_tile, num_warps=min(DRAW_WARPS, draw_tile),
        **_layout.needed_methods(vocab_size, temperature, top_k), **options,
    )  # fmt: skip
    return tokens

"""`masked_argmax` in Triton: one kernel finds the best token in each block of a row, and a second the row's best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import next_power_of_2
from ...runtime.triton import NEVER, await_previous_kernel, launch_options, to_key
from ..bitmask.layout import blocks_per_row, is_aligned, misalignment
from ..bitmask.mask_kernels import bits_from, block_start, is_allowed

_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _best(values, allowed, tokens):
    """An int64 that is largest for the best token: the key is its high half, and the inverted id its low half."""
    values = values.to(tl.float32)
    keys = tl.where(allowed, tl.where(values == values, to_key(values), _INT32_MAX), NEVER)
    top = tl.max(keys)
    return (top.to(tl.int64) << 32) | tl.max(tl.where(allowed & (keys == top), _INT32_MAX - tokens, 0))


@triton.jit(do_not_specialize=["misalignment"], do_not_specialize_on_alignment=["bitmask"])
def _best_of_blocks(
    logits, bitmask, logits_stride, bitmask_stride, misalignment, bests,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ALIGNED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    PACK: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    index = (tl.program_id(0) // BLOCKS).to(tl.int64)
    row, words = logits + index * logits_stride, bitmask + index * bitmask_stride
    start = block_start(tl.program_id(0) % BLOCKS, index * logits_stride, logits, misalignment, BLOCK, ALIGNED)
    firsts, lanes = tl.arange(0, BLOCK // PACK)[:, None] * PACK, tl.arange(0, PACK)[None, :]
    tokens = start + firsts + lanes
    await_previous_kernel(PDL)

    if (start >= 0) & (start + BLOCK <= VOCAB):
        bits = bits_from(words, start + firsts, PACK, ALIGNED)
        values = tl.load(tl.multiple_of(row + start, 16) + firsts + lanes, bits != 0)
        best = _best(values, (bits >> lanes) & 1 == 1, tokens)
    else:
        allowed = is_allowed(words, tokens, VOCAB)
        best = _best(tl.load(row + tokens, allowed), allowed, tokens)
    tl.store(bests + tl.program_id(0), best)


@triton.jit
def _best_of_rows(bests, tokens, BLOCKS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    await_previous_kernel(PDL)
    best = tl.max(tl.load(bests + row * BLOCKS + tl.minimum(tl.arange(0, TILE), BLOCKS - 1)))
    tl.store(tokens + row, tl.where(best >> 32 == NEVER, -1, _INT32_MAX - (best & _INT32_MAX)))


def masked_argmax(
    logits: Tensor, bitmask: Tensor, vocab_size: int, *, BLOCK: int = 4096, num_warps: int = 4, PDL: bool = True
) -> Tensor:
    rows, block = logits.shape[0], max(BLOCK, 16)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    if not (rows and vocab_size):
        return tokens.fill_(-1)
    blocks, options = blocks_per_row(logits, vocab_size, block), launch_options(PDL, logits.device)
    bests = tokens.new_empty((rows, blocks))
    _best_of_blocks[(rows * blocks,)](
        logits, bitmask, logits.stride(0), bitmask.stride(0), misalignment(logits), bests,
        vocab_size, block, blocks, is_aligned(logits), num_warps=num_warps, **options,
    )  # fmt: skip
    _best_of_rows[(rows,)](bests, tokens, blocks, next_power_of_2(blocks), num_warps=1, **options)
    return tokens

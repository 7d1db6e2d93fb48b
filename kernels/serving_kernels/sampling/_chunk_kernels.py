"""What both of `sample`'s Triton kernels know of a row: its parameters, and its logits in chunks.

The arithmetic gives the same bits as that of chunks.cuh, so that the two back ends draw the same tokens.
"""

import triton
import triton.language as tl

from . import _layout

CHUNK = tl.constexpr(_layout.CHUNK)
NO_LOGIT = tl.constexpr(float("-inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def of_row(values, number, index, DTYPE: tl.constexpr):
    return tl.full((), number, DTYPE) if values is None else tl.load(values + index).to(DTYPE)


@triton.jit
def shaping(temperature, top_k, VOCAB: tl.constexpr):
    """The factor from a difference of logits to a power of two, and a top-k that is 0 if off and 1 if greedy."""
    is_random = temperature >= 1e-30
    scale = tl.div_rn(tl.full((), 1.44269504, tl.float32), tl.where(is_random, tl.minimum(temperature, 1e30), 1.0))
    return scale, tl.where(is_random, tl.where((top_k > 0) & (top_k < VOCAB), top_k, 0), 1).to(tl.int32)


@triton.jit
def units(logits, top, scale):
    """Each logit's probability over that of `top`, in units of 2^-23. Integers give the same sum in any order."""
    weights = tl.minimum(tl.exp2((logits - tl.maximum(top, -_LARGEST)) * scale), 1.0)
    return (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000


@triton.jit
def load_chunks(row, words, chunks, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    """The logits [chunks, CHUNK] in fp32, with -inf for a banned token, a NaN or a chunk past the vocabulary."""
    # Triton 3.6 can miscompile a reduction over a reshaped tensor, so the words get no axis of their own.
    tokens = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    # A mask that is the same for WIDTH neighbours keeps the loads wide. The row's length is a multiple of WIDTH.
    is_read, is_allowed = tokens < (VOCAB + WIDTH - 1) // WIDTH * WIDTH, tokens < VOCAB
    if words is not None:
        word = tl.load(words + tokens // 32, tokens // 32 * 32 < VOCAB, other=0)
        is_read, is_allowed = is_read & (word != 0), is_allowed & ((word >> (tokens & 31)) & 1 == 1)
    logits = tl.load(row + tokens, is_read, other=0).to(tl.float32)
    return tl.where(is_allowed & (logits == logits), tl.minimum(logits, _LARGEST), NO_LOGIT)

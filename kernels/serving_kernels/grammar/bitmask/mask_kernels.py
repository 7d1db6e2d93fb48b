"""Triton helpers that map the columns of a row of logits to their bits in the mask."""

import triton
import triton.language as tl


@triton.jit
def block_start(block, offset, logits, misalignment, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """The first column of a block of the row at `offset`. It is aligned to a 32-byte sector, so it may be negative."""
    start = block * BLOCK
    if not ALIGNED:
        start -= ((misalignment + offset) % (256 // logits.dtype.element_ty.primitive_bitwidth)).to(tl.int32)
    return start


@triton.jit
def is_allowed(words, columns, VOCAB: tl.constexpr):
    """Whether the mask allows each column. Columns outside the vocabulary are safe to pass, and are not allowed."""
    word = tl.load(words + (columns >> 5), (columns >= 0) & (columns < VOCAB), other=0)
    return (word >> (columns & 31)) & 1 == 1


@triton.jit
def bits_from(words, firsts, COUNT: tl.constexpr, ALIGNED: tl.constexpr):
    """The COUNT mask bits that start at each column in `firsts`. All of them must be inside the vocabulary."""
    bits = tl.load(words + (firsts >> 5)).to(tl.uint32, bitcast=True) >> (firsts & 31).to(tl.uint32)
    if not ALIGNED:
        bits |= (tl.load(words + ((firsts + COUNT - 1) >> 5)) << 1 << (31 - (firsts & 31))).to(tl.uint32, bitcast=True)
    return bits.to(tl.int32, bitcast=True) & ((1 << COUNT) - 1)

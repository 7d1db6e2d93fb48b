"""A row of logits beside its row of the mask, in Triton."""

import triton
import triton.language as tl


@triton.jit
def block_start(block, offset, logits, lead, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """The first column of a block of the row at `offset`. It lies on a 32-byte sector, so it may be negative."""
    start = block * BLOCK
    if not ALIGNED:
        start -= ((lead + offset) % (256 // logits.dtype.element_ty.primitive_bitwidth)).to(tl.int32)
    return start


@triton.jit
def is_allowed(words, columns, VOCAB: tl.constexpr):
    """For any columns. Those outside the vocabulary are not."""
    word = tl.load(words + (columns >> 5), (columns >= 0) & (columns < VOCAB), other=0)
    return (word >> (columns & 31)) & 1 == 1


@triton.jit
def bits_from(words, firsts, COUNT: tl.constexpr, ALIGNED: tl.constexpr):
    """The mask's COUNT bits from each of `firsts` on, all of which must be in the vocabulary."""
    bits = tl.load(words + (firsts >> 5)).to(tl.uint32, bitcast=True) >> (firsts & 31).to(tl.uint32)
    if not ALIGNED:
        bits |= (tl.load(words + ((firsts + COUNT - 1) >> 5)) << 1 << (31 - (firsts & 31))).to(tl.uint32, bitcast=True)
    return bits.to(tl.int32, bitcast=True) & ((1 << COUNT) - 1)

"""Keys in Triton: integers that sort in the same order as the floats that they encode.

A warp finds the largest of 32 integers in one instruction (`redux.sync`), whereas floats take five shuffles.
"""

import triton
import triton.language as tl

NEVER = tl.constexpr(-(2**31))  # below the key of every number
LOWEST = tl.constexpr(-(2**31) + 0x7FFFFF)  # the key of -inf


@triton.jit
def _flip_negatives(bits):
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def to_key(values):
    """Encode floats as int32 keys. Adding 0 turns -0.0 into 0.0, so that the two tie."""
    return _flip_negatives((values + 0.0).to(tl.int32, bitcast=True))


@triton.jit
def from_key(keys):
    return _flip_negatives(keys).to(tl.float32, bitcast=True)

"""What happens to the values between the products, in Triton: the activation and quantising to fp8."""

import triton
import triton.language as tl

from . import _types

_ALPHA, _LIMIT = tl.constexpr(_types.GPT_OSS_ALPHA), tl.constexpr(_types.GPT_OSS_LIMIT)
_FP8_MAX, _MIN_AMAX = tl.constexpr(_types.FP8_MAX), tl.constexpr(_types.MIN_AMAX)
SCALE_BLOCK = tl.constexpr(_types.SCALE_BLOCK)


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gpt_oss":
        # Comparisons keep a NaN, which a minimum would replace by the limit.
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1.0
        gain = tl.sigmoid(gate * _ALPHA)
    elif ACTIVATION == "gelu":
        gain = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
        gain = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gain = tl.sigmoid(gate)
    return gate * gain * up


@triton.jit
def quantize(block):
    """Return `block` [rows, SCALE_BLOCK] in fp8, and the scale of each row."""
    block = block.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(block), 1), _MIN_AMAX) * (1 / _FP8_MAX)
    # An approximate division would round some ties differently from the reference.
    return (block * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)[:, None]).to(tl.float8e4nv), scale


@triton.jit
def store_rows(out, scales, values, rows, present, tile, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Store one tile of columns in the contiguous `out`. With `scales`, a tile is one block, and it is quantised."""
    columns = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = present[:, None]
    if WIDTH // BLOCK * BLOCK < WIDTH:  # the interpreter has no `%` of an int and a constexpr
        inside &= columns < WIDTH
        values = tl.where(columns < WIDTH, values, 0.0)
    rows = rows.to(tl.int64)
    if scales is not None:
        tl.static_assert(BLOCK == SCALE_BLOCK)
        values, scale = quantize(values)
        tl.store(scales + rows * tl.cdiv(WIDTH, SCALE_BLOCK) + tile, scale, present)
    tl.store(out + rows[:, None] * WIDTH + columns, values, inside)

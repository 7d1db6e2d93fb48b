"""Dequantise a tile of 4-bit weights in Triton. `_packed_layout.py` describes how they are stored.

Between its loads and the product, a tile passes only through elementwise operations, joins and reshapes. Triton can
then load the words straight into the tensor cores' operand layout, so the 16-bit weights never leave the registers.
Small changes can lose that, or the arithmetic on pairs. A test reads the SASS for both.
"""

import triton
import triton.language as tl

from . import _packed_layout

_RUN, _SYMMETRIC_ZERO = tl.constexpr(_packed_layout.RUN), tl.constexpr(_packed_layout.SYMMETRIC_ZERO)


@triton.jit
def _load_groups(words, stride, rows, step, BITS: tl.constexpr, P: tl.constexpr):
    """Return the field of `BITS` for each row and each span of a step's terms, with garbage in the bits above it."""
    # With a single span, Triton would dequantise in another layout and convert the result through shared memory.
    SPAN: tl.constexpr = P.group_size if P.group_size < P.block_k else P.block_k // 2
    PER_WORD: tl.constexpr = 32 // BITS
    spans = tl.arange(0, P.block_k // SPAN)[None, :]
    groups = (step.to(tl.uint32) * (P.block_k // SPAN) + spans) // (P.group_size // SPAN)
    pointers = words + (groups // PER_WORD).to(tl.int64) * stride + rows[:, None]
    fields = tl.load(pointers, groups < P.depth // P.group_size, other=0) if P.depth % P.block_k else tl.load(pointers)
    return fields >> (groups % PER_WORD * BITS).to(tl.int32)


@triton.jit
def _repeated(spans, COLUMNS: tl.constexpr):
    ROWS: tl.constexpr = spans.shape[0]
    SPANS: tl.constexpr = spans.shape[1]
    return tl.broadcast_to(spans[:, :, None], ROWS, SPANS, COLUMNS // SPANS).reshape(ROWS, COLUMNS)


@triton.jit
def _low_half(words, DTYPE: tl.constexpr):
    return words.to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def _in_order(first, second, third, fourth, DTYPE: tl.constexpr, P: tl.constexpr):
    """The arguments are [rows, words], and hold the pairs j = 0 to 3. Return their halves [rows, block_k]."""
    ROWS: tl.constexpr = first.shape[0]
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(ROWS, P.block_k // _RUN, 4, 4)
    pairs = pairs.permute(0, 1, 3, 2)
    return tl.join(_low_half(pairs, DTYPE), _low_half(pairs >> 16, DTYPE)).reshape(ROWS, P.block_k)


@triton.jit
def _pair(words, start, P: tl.constexpr):
    """Add the lowest code of each half of a word to that half of `start`."""
    if P.zero_points or P.capability == 0:
        pair = (words & 0xF000F) + start
    else:  # `words & 0xF000F | start` in one instruction. The compiler would take one for each constant.
        operands = [words, tl.full(words.shape, start, tl.int32)]
        pair = tl.inline_asm_elementwise("lop3.b32 $0, $1, 0xF000F, $2, 0xEA;", "=r,r,r", operands, tl.int32, True, 1)
    return pair


@triton.jit
def _integers(words, zeros, DTYPE: tl.constexpr, P: tl.constexpr):
    """Each code minus its zero point. From `BASE` on, adding to a float's bits adds as much to its value."""
    BASE: tl.constexpr = 1024 if DTYPE.is_fp16() else 128
    BASE_BITS: tl.constexpr = 0x6400 if DTYPE.is_fp16() else 0x4300
    EXCESS: tl.constexpr = _SYMMETRIC_ZERO if zeros is None else 16
    if zeros is None:
        start: tl.constexpr = BASE_BITS * 0x10001
    else:  # the excess keeps the difference positive
        start = _repeated((BASE_BITS + EXCESS - (zeros & 15)) * 0x10001, P.block_k // 8)
    codes = _in_order(
        _pair(words, start, P), _pair(words >> 4, start, P), _pair(words >> 8, start, P), _pair(words >> 12, start, P),
        DTYPE, P,
    )  # fmt: skip
    return codes - tl.full([], BASE + EXCESS, DTYPE)


@triton.jit
def _e2m1(words, P: tl.constexpr):
    """With its sign in bit 15 and its other bits in 6 to 8, a code is the bf16 of its value divided by 2^126."""
    MASK: tl.constexpr = 0x81C081C0 - 2**32
    # Each product is two shifted copies of a code, one for the sign and one for the rest.
    high = words >> 8
    codes = _in_order(
        (words & 0xF000F) * 0x1040 & MASK, (words & 0xF000F0) * 0x104 & MASK,
        (high & 0xF000F) * 0x1040 & MASK, (high & 0xF000F0) * 0x104 & MASK, tl.bfloat16, P,
    )  # fmt: skip
    return codes * tl.full([], 2.0**126, tl.bfloat16)


@triton.jit
def _scaled(values, scales):
    """Multiply without rounding a scale first. Arithmetic in 16 bits takes two values an instruction."""
    COLUMNS: tl.constexpr = values.shape[1]
    if scales.dtype == values.dtype:
        weights = values * _repeated(scales, COLUMNS)
    elif scales.dtype == tl.float16:
        # bf16 leaves three bits of the scale over. Their product with a code is exact, so only the fma rounds.
        high = scales.to(tl.float32).to(tl.bfloat16)
        low = (scales.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        weights = tl.fma(values, _repeated(high, COLUMNS), values * _repeated(low, COLUMNS))
    else:
        weights = values.to(tl.float32) * _repeated(scales.to(tl.float32), COLUMNS)
    return weights


@triton.jit
def _load_scales(matrix, expert, rows, step, DTYPE: tl.constexpr, P: tl.constexpr):
    BITS: tl.constexpr = 8 if P.packing == "mxfp4" else 32 if P.packing == "int4_fp32" else 16
    words = matrix.scales + expert * matrix.scale_expert_stride
    fields = _load_groups(words, matrix.scale_row_stride, rows, step, BITS, P)
    if P.packing == "mxfp4":
        scales = _low_half(tl.maximum((fields & 255) << 7, 64), tl.bfloat16)  # 2^-127 is subnormal
    elif P.packing == "int4_fp32":
        scales = fields.to(tl.float32, bitcast=True)
    elif P.packing == "int4_bf16" and DTYPE.is_fp16():
        # If LLVM saw a bf16 being widened, it would multiply in fp16, which lacks the range for such a scale.
        scales = (fields << 16).to(tl.float32, bitcast=True)
    else:
        scales = _low_half(fields, tl.bfloat16 if P.packing == "int4_bf16" else tl.float16)
    return scales


@triton.jit
def load_packed(matrix, expert, rows, step, DTYPE: tl.constexpr, P: tl.constexpr):
    """Return one step's weights [rows, block_k], rounded to `DTYPE`. Terms past the end have a scale near 0."""
    step = tl.cast(step, tl.int32)
    columns = step * (P.block_k // 8) + tl.arange(0, P.block_k // 8)[None, :]
    pointers = matrix.data + expert * matrix.expert_stride + rows[:, None] * P.row_words + columns
    words = tl.load(pointers, columns < P.depth // 8, other=0) if P.depth % P.block_k else tl.load(pointers)
    scales = _load_scales(matrix, expert, rows, step, DTYPE, P)
    if P.packing == "mxfp4":
        values = _e2m1(words, P)
    elif P.zero_points:
        zeros = matrix.zeros + expert * matrix.zero_expert_stride
        values = _integers(words, _load_groups(zeros, matrix.zero_row_stride, rows, step, 4, P), DTYPE, P)
    else:
        values = _integers(words, None, DTYPE, P)
    return _scaled(values, scales).to(DTYPE)


@triton.jit
def await_operands(P: tl.constexpr):
    """Call this at the end of each step. wgmma reads its weights from the registers while later instructions run.

    Triton 3.6 lets the next step overwrite those registers too early, which with large tiles gives wrong results.
    """
    if P.capability == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)

"""One tile of a product of gathered rows and one expert's matrix, in Triton. Every product of the layer uses it.

Only `Matrix` and `_load_weights`, with `load_packed` for 4 bits, know how weights are stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import cdiv
from ...runtime.target import capability
from ._packed_kernels import await_operands, load_packed
from .value_kernels import SCALE_BLOCK, quantize

# The shared memory that a pipeline may take, by compute capability. It leaves room for the scales and the epilogue.
_PIPELINE_KIB = {80: 152, 90: 216, 100: 200}
_SMALL_PIPELINE_KIB = 96
# Which rows of weights an operand holds. A product that is not gated has only the first kind.
_GATE, _UP, _BOTH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Product(NamedTuple):
    """What is compiled into a product of [rows, depth] and the transpose of [outputs, depth]."""

    outputs: int  # of the gate alone, if `gated`
    depth: int
    block_m: int  # rows of activations in a tile
    block_n: int  # outputs in a tile
    block_k: int  # terms in a step; with fp8, exactly one block of scales
    stages: int
    splits: int = 1  # programs that share a tile's sum
    tiles: int = 1  # consecutive ones that one program computes
    tall: bool = False  # whether the weights are the left operand of the tensor cores
    gated: bool = False  # whether each output has two rows of weights, gate and up
    joined: bool = False  # whether the gate and up rows form one operand
    interleaved: bool = False
    fp8: bool = False
    biased: bool = False
    # The rest describes 4-bit weights, if there is a `group_size`.
    group_size: int = 0
    packing: str = ""
    zero_points: bool = False
    capability: int = 0  # for inline assembly; 0 in the interpreter
    row_words: int = 0  # the row stride: Triton cannot tell that an argument such as gpt-oss's 360 is 16-byte aligned


def fitted(product: Product, x: Tensor) -> Product:
    """The product with no more stages than it has steps to overlap, or than fit on the GPU that holds its input `x`."""
    weights = (1 + product.gated) * product.block_n * product.block_k
    bits = 6 if product.group_size else 8 if product.fp8 else 16  # with the scales and zero points, at most
    stage_bytes = weights * bits // 8 + product.block_m * product.block_k * x.itemsize
    room = _PIPELINE_KIB.get(capability(x.device), _SMALL_PIPELINE_KIB) * 1024 // stage_bytes
    steps = cdiv(product.depth, product.block_k * product.splits) * product.tiles
    return product._replace(stages=max(1, min(product.stages, room, steps + 1)))


class Matrix(NamedTuple):
    """The weights of a product, as a kernel argument."""

    data: Tensor  # not "values", which is an attribute of Triton's own tuples
    expert_stride: int
    row_stride: int
    scales: Tensor
    scale_expert_stride: int
    scale_row_stride: int
    bias: Tensor
    bias_stride: int
    zeros: Tensor
    zero_expert_stride: int
    zero_row_stride: int


def matrix_of(
    values: Tensor, scales: Tensor | None = None, bias: Tensor | None = None, zeros: Tensor | None = None
) -> Matrix:
    # A tuple argument cannot carry None through a helper, so `values` stands in for an absent tensor.
    scales, bias, zeros = (values if tensor is None else tensor for tensor in (scales, bias, zeros))
    return Matrix(
        values, values.stride(0), values.stride(1), scales, scales.stride(0), scales.stride(1), bias, bias.stride(0),
        zeros, zeros.stride(0), zeros.stride(1),
    )  # fmt: skip


@triton.jit
def _weight_rows(outputs, is_up, P: tl.constexpr):
    return 2 * outputs + is_up if P.interleaved else outputs + is_up * P.outputs


@triton.jit
def _tile_rows(tile, PART: tl.constexpr, P: tl.constexpr):
    """Return an operand's rows of weights, and whether each is an up row.

    Outputs past the end repeat earlier ones, so that loads need no mask for them. They are never stored.
    """
    if PART == _BOTH:  # in turns of 8, so that the tensor cores leave an output's two sums in one thread
        lanes = tl.arange(0, 2 * P.block_n)
        outputs, is_up = tile * P.block_n + lanes // 16 * 8 + lanes % 8, lanes // 8 % 2
    else:
        outputs, is_up = tile * P.block_n + tl.arange(0, P.block_n), PART
    if P.outputs % P.block_n:
        # The scales of 4-bit weights run along the outputs, and a remainder keeps their loads wide.
        outputs = outputs % P.outputs if P.group_size else tl.minimum(outputs, P.outputs - 1)
    return _weight_rows(outputs, is_up, P).to(tl.int64), is_up


@triton.jit
def _load_weights(matrix, expert, tile, step, PART: tl.constexpr, DTYPE: tl.constexpr, P: tl.constexpr):
    """Return one step's weights [rows, block_k], and their scale, which broadcasts to [block_m, rows]."""
    rows, is_up = _tile_rows(tile, PART, P)
    if P.group_size:
        weights = load_packed(matrix, expert, rows, step, DTYPE, P)
    else:
        terms = step * P.block_k + tl.arange(0, P.block_k)[None, :]
        pointers = matrix.data + expert * matrix.expert_stride + rows[:, None] * matrix.row_stride + terms
        weights = tl.load(pointers, terms < P.depth, other=0.0) if P.depth % P.block_k else tl.load(pointers)
    scale = 1.0
    if P.fp8:
        scales, stride = matrix.scales + expert * matrix.scale_expert_stride + step, matrix.scale_row_stride
        first = tl.cast(tile, tl.int64) * P.block_n
        if P.interleaved or P.block_n > SCALE_BLOCK or (PART != _GATE and P.outputs % P.block_n):
            scale = tl.load(scales + rows // SCALE_BLOCK * stride)[None, :]
        elif PART == _BOTH:  # the tile's gate rows are all in one block, and so are its up rows
            up_scale = tl.load(scales + (first + P.outputs) // SCALE_BLOCK * stride)
            scale = tl.where(is_up == 1, up_scale, tl.load(scales + first // SCALE_BLOCK * stride))[None, :]
        else:
            scale = tl.load(scales + _weight_rows(first, PART, P) // SCALE_BLOCK * stride)
    return weights, scale


@triton.jit
def _load_activations(x, stride, scales, rows, present, step, P: tl.constexpr):
    """Return one step's activations [block_m, block_k], and each row's scale. fp8 without `scales` quantises them."""
    terms = step * P.block_k + tl.arange(0, P.block_k)[None, :]
    inside = present[:, None]
    if P.depth % P.block_k:
        inside &= terms < P.depth
    values, scale = tl.load(x + rows[:, None] * stride + terms, inside, other=0.0), 1.0
    if scales is not None:
        scale = tl.load(scales + rows * tl.cdiv(P.depth, SCALE_BLOCK) + step, present, other=0.0)
    elif P.fp8:
        values, scale = quantize(values)
    return values, scale


@triton.jit
def _accumulate(total, x, x_scale, weights, weight_scale, P: tl.constexpr):
    # wgmma needs 64 rows on the left but only 8 on the right, so a few tokens waste less as the right operand.
    if P.tall:
        left, right = weights, x
    else:
        left, right = x, weights
    if P.fp8:
        # Each block's sum starts afresh, which also keeps it out of the tensor cores' short accumulator.
        scale = x_scale[:, None] * weight_scale
        total += tl.dot(left, tl.trans(right)) * (tl.trans(scale) if P.tall else scale)
    else:
        total = tl.dot(left, tl.trans(right), total)
    return total


@triton.jit
def _with_bias(total, matrix, expert, tile, split, PART: tl.constexpr, P: tl.constexpr):
    if P.biased:
        bias = tl.load(matrix.bias + expert * matrix.bias_stride + _tile_rows(tile, PART, P)[0])
        total += tl.where(split == 0, bias.to(tl.float32), 0.0)[None, :]
    return total


@triton.jit
def multiply(x, stride, scales, rows, present, matrix, expert, tile, split, P: tl.constexpr):
    """Multiply the `present` ones among `rows` of `x` by one tile of an expert's outputs, over one split of the terms.

    Return the fp32 sums [block_m, block_n] of the gate and of the up rows. The second is zero unless `P.gated`.
    """
    STEPS: tl.constexpr = (P.depth + P.block_k - 1) // P.block_k
    WIDTH: tl.constexpr = 2 * P.block_n if P.joined else P.block_n
    LEFT: tl.constexpr = WIDTH if P.tall else P.block_m
    RIGHT: tl.constexpr = P.block_m if P.tall else WIDTH
    rows, expert = rows.to(tl.int64), tl.cast(expert, tl.int64)
    gate = tl.zeros([LEFT, RIGHT], tl.float32)
    up = tl.zeros_like(gate)
    # Giving the stages here, and not in the launch, pipelines the loads of the scales too.
    for step in tl.range(split * STEPS // P.splits, (split + 1) * STEPS // P.splits, num_stages=P.stages):
        values, scale = _load_activations(x, stride, scales, rows, present, step, P)
        weights, weight_scale = _load_weights(matrix, expert, tile, step, _BOTH if P.joined else _GATE, values.dtype, P)
        if P.gated and not P.joined:
            up_weights, up_scale = _load_weights(matrix, expert, tile, step, _UP, values.dtype, P)
            up = _accumulate(up, values, scale, up_weights, up_scale, P)
        gate = _accumulate(gate, values, scale, weights, weight_scale, P)
        if P.group_size:
            await_operands(P)
    if P.tall:
        gate, up = tl.trans(gate), tl.trans(up)
    if P.joined:
        pairs = gate.reshape(P.block_m, P.block_n // 8, 2, 8).permute(0, 1, 3, 2)
        gate, up = pairs.reshape(P.block_m, P.block_n, 2).split()
    if P.gated:
        up = _with_bias(up, matrix, expert, tile, split, _UP, P)
    return _with_bias(gate, matrix, expert, tile, split, _GATE, P), up

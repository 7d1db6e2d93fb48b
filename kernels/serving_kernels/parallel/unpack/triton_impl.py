"""`unpack_tokens` in Triton: one program for each block of a token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from ...moe.experts import require_fp8_support
from ...moe.experts.value_kernels import SCALE_BLOCK
from ...runtime.sizes import cdiv, next_power_of_2
from ...runtime.triton import await_previous_kernel, launch_options


@triton.jit
def _unpack(
    values, values_stride, scales, scales_stride, ids, ids_stride, hidden, hidden_stride,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    GROUPS: tl.constexpr = BLOCK // SCALE_BLOCK
    token, slots = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.arange(0, SLOTS)
    groups = (tl.program_id(0) % BLOCKS * GROUPS + tl.arange(0, GROUPS))[:, None]
    columns = groups * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :]
    await_previous_kernel(PDL)
    if tl.max(tl.load(ids + token * ids_stride + slots, slots < TOP_K, other=-1)) >= 0:
        block = tl.load(values + token * values_stride + columns, columns < WIDTH, other=0.0)
        scale = tl.load(scales + token * scales_stride + groups, groups * SCALE_BLOCK < WIDTH)
        tl.store(hidden + token * hidden_stride + columns, block.to(tl.float32) * scale, columns < WIDTH)


def unpack_tokens(
    values: Tensor,
    scales: Tensor,
    ids: Tensor,
    hidden: Tensor,
    *,
    BLOCK: int = 2048,
    num_warps: int = 4,
    PDL: bool = True,
) -> None:
    require_fp8_support(values.device, "values is fp8")
    (tokens, width), top_k = hidden.shape, ids.shape[1]
    if hidden.numel():
        _unpack[(tokens * cdiv(width, BLOCK),)](
            values, values.stride(0), scales, scales.stride(0), ids, ids.stride(0), hidden, hidden.stride(0),
            width, top_k, next_power_of_2(top_k), BLOCK, num_warps=num_warps, **launch_options(PDL, hidden.device),
        )  # fmt: skip

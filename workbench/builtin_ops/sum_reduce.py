"""`sum_reduce`: its cases, config spaces and peers."""

import math
from typing import Any

import torch

import serving_kernels as sk
from serving_kernels.moe import reduce
from serving_kernels.moe.reduce import cuda_impl, reference, triton_impl

from ..declaring import grid, op
from ._producers import down_product


def inputs(
    tokens: int,
    hidden: int = 7168,
    top_k: int = 8,
    dtype: torch.dtype = torch.bfloat16,
    scale: float = 1.0,
    values: str = "normal",
) -> dict[str, Any]:
    x = torch.randn(tokens, top_k, hidden, dtype=dtype)
    if values == "non-finite":
        x.view(-1)[::7], x.view(-1)[::11], x.view(-1)[::29] = math.inf, -math.inf, math.nan
    elif values != "normal":
        raise ValueError(f"values is {values!r} but must be 'normal' or 'non-finite'")
    return {"x": x, "out": torch.empty(tokens, hidden, dtype=dtype), "scale": scale}


def eager(x: torch.Tensor, out: torch.Tensor, scale: float) -> None:
    if torch.compiler.is_compiling():
        # Inductor fuses slot-by-slot additions into one pass, and makes a slower kernel of torch.sum.
        return reference.sum_reduce(x, out, scale)
    torch.sum(x, 1, out=out)
    if scale != 1:
        out.mul_(scale)


sum_reduce = op(
    inputs=inputs,
    writes=["out"],
    cases=grid(hidden=[7168, 2048], tokens=[1, 16, 64, 256, 1024, 4096, 16384]),
    checks=[
        *grid(tokens=3, top_k=3, hidden=1025, dtype=[torch.float32, torch.float16], scale=2.5),
        {"tokens": 0, "top_k": 2, "hidden": 24},
        {"tokens": 2, "top_k": 1, "hidden": 7, "scale": 0.0},
        {"tokens": 2, "top_k": 22, "hidden": 264},
        {"tokens": 5, "top_k": 3, "hidden": 24, "values": "non-finite"},
        {"tokens": 257, "top_k": 3, "hidden": 24, "scale": 0.5},  # one past a common tile, in both directions
    ],
    eager=eager,
    producer=down_product,
    contiguous="rows",
    table_case=reduce.table_case,
)(reference.sum_reduce)


@sum_reduce.impl
def auto(x: torch.Tensor, out: torch.Tensor, scale: float) -> None:
    sk.sum_reduce(x, scale=scale, out=out)


sum_reduce.impl(
    triton_impl.sum_reduce,
    name="triton",
    BLOCK=[256, 512, 1024, 2048],
    num_warps=[1, 2, 4, 8],
    STREAM=[False, True],
    PDL=[True, False],
    where=lambda BLOCK, num_warps: 2 <= BLOCK // (32 * num_warps) <= 16,
)
sum_reduce.impl(
    cuda_impl.sum_reduce,
    name="cuda",
    THREADS=[32, 64, 128, 256, 512],
    PACKS=[1, 2],
    STREAM=[False, True],
    PDL=[True, False],
)


@sum_reduce.peer(requires="sgl_kernel")
def sgl_kernel(x: torch.Tensor, out: torch.Tensor, scale: float) -> None:
    import sgl_kernel

    sgl_kernel.moe_sum_reduce(x, out, scale)


@sum_reduce.peer(name="sglang triton", requires="sglang.kernels.ops.moe.fused_moe_triton_kernels")
def sglang_triton(x: torch.Tensor, out: torch.Tensor, scale: float) -> None:
    from sglang.kernels.ops.moe.fused_moe_triton_kernels import moe_sum_reduce_triton

    moe_sum_reduce_triton(x, out, scale)

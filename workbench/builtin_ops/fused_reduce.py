"""`fused_reduce`, which is `sum_reduce` with weights, ids, rows or a shared expert: its cases, spaces and peers."""

import math
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe import fused_reduce as public
from serving_kernels.moe.fused_reduce import cuda_impl, reference, triton_impl

from ..declaring import Unsupported, grid, op
from ._producers import down_product


def inputs(
    tokens: int,
    absent: float = 0.0,
    permuted: bool = False,
    hidden: int = 7168,
    top_k: int = 8,
    dtype: torch.dtype = torch.bfloat16,
    weighted: bool = True,
    shared: bool = False,
    scale: float = 1.0,
) -> dict[str, Any]:
    """`absent` is the chance that a slot has id -1 and holds NaN. With `permuted`, slots are found through `rows`."""
    x, ids, rows = torch.randn(tokens, top_k, hidden, dtype=dtype), None, None
    if absent:
        ids = torch.where(torch.rand(tokens, top_k) < absent, -1, torch.arange(top_k)).int()
        x.masked_fill_(ids[:, :, None] < 0, math.nan)
    if permuted:
        order = torch.randperm(tokens * top_k)
        x, rows = x.flatten(0, 1)[order], order.argsort().int().view(tokens, top_k)
    return {
        "x": x,
        "out": torch.empty(tokens, hidden, dtype=dtype),
        "scale": scale,
        # The peer that supports `rows` accepts weights only in the activations' dtype.
        "weights": torch.rand(tokens, top_k, dtype=dtype if permuted else torch.float32) if weighted else None,
        "ids": ids,
        "rows": rows,
        "shared": torch.randn(tokens, hidden, dtype=dtype) if shared else None,
    }


def nbytes(x: Tensor, out: Tensor, ids: Tensor | None, shared: Tensor | None, **others: Any) -> int:
    """The present slots and the shared expert are read, and the sums are written."""
    slots = x.nbytes if ids is None else int((ids >= 0).sum()) * x.shape[-1] * x.itemsize
    return slots + out.nbytes * (1 if shared is None else 2)


_SIZES = [1, 64, 1024, 4096, 16384]

fused_reduce = op(
    inputs=inputs,
    writes=["out"],
    cases=grid(absent=0.875, tokens=_SIZES) + grid(permuted=True, tokens=_SIZES),
    checks=[
        {"tokens": 0, "top_k": 2, "hidden": 24, "permuted": True},
        {"tokens": 3, "top_k": 3, "hidden": 1025, "absent": 0.4, "permuted": True, "shared": True, "scale": 2.5},
        {"tokens": 2, "top_k": 35, "hidden": 264, "absent": 0.2, "dtype": torch.float32},
        {"tokens": 2, "top_k": 2, "hidden": 7, "absent": 1.0, "weighted": False, "dtype": torch.float16},
    ],
    nbytes=nbytes,
    producer=down_product,
    contiguous="rows",
    table_case=public.table_case,
)(reference.fused_reduce)


@fused_reduce.impl
def auto(x: Tensor, **arguments: Any) -> None:
    sk.sum_reduce(x, **arguments)


fused_reduce.impl(
    triton_impl.fused_reduce,
    name="triton",
    BLOCK=[256, 1024, 2048],
    num_warps=[1, 4],
    STREAM=[False, True],
    PDL=[True, False],
    where=lambda BLOCK, num_warps: 2 <= BLOCK // (32 * num_warps) <= 16,
)
fused_reduce.impl(
    cuda_impl.fused_reduce,
    name="cuda",
    THREADS=[32, 64, 128],
    SLOTS=[1, 2, 4, 8],
    PACKS=[1, 2, 4],
    STREAM=[False, True],
    PDL=[True, False],
    where=lambda SLOTS, PACKS: 4 <= SLOTS * PACKS <= 8,
)


@fused_reduce.peer(requires="sgl_kernel")
def sgl_kernel(x: Tensor, out: Tensor, scale: float, weights: Tensor | None, rows: Tensor | None, **rest: Any) -> None:
    import sgl_kernel

    if rows is None or scale != 1 or any(tensor is not None for tensor in rest.values()):
        raise Unsupported("it takes rows, and no absent slots, scale or shared expert")
    sgl_kernel.apply_shuffle_mul_sum(x, out, rows.flatten(), None if weights is None else weights.flatten())


@fused_reduce.peer(name="sglang triton", requires="sglang.kernels.ops.moe.moe_fused_mul_sum")
def sglang_triton(
    x: Tensor, out: Tensor, scale: float, weights: Tensor | None, ids: Tensor | None, **rest: Any
) -> None:
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum

    if weights is None or any(tensor is not None for tensor in rest.values()):
        raise Unsupported("it takes weights, and no rows or shared expert")
    moe_fused_mul_sum(x, weights, out, ids, None, scale)

"""`permute`: its cases, config spaces and peer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe import permute as public
from serving_kernels.moe.permute import cuda_impl, reference, triton_impl

from ..checking import assert_close
from ..declaring import grid, op
from ._moe import routed_ids
from ._producers import router


def inputs(
    tokens: int,
    hidden: int = 7168,
    experts: int = 256,
    top_k: int = 8,
    routing: str = "even",
    dtype: torch.dtype = torch.bfloat16,
) -> dict[str, Any]:
    ids = routed_ids(tokens, experts, top_k, routing)
    return {"hidden": torch.randn(tokens, hidden, dtype=dtype), "ids": ids, "num_experts": experts}


def compare(got: dict[str, Tensor], expected: dict[str, Tensor], inputs: dict[str, Any]) -> None:
    """Compare exactly, ignoring the unused rows after the last expert's."""
    used = int(expected["offsets"][-1])
    for name, rows in (("offsets", None), ("rows", None), ("hidden", used)):
        assert_close(got[name][:rows], expected[name][:rows], rtol=0, atol=0, name=name)


def nbytes(hidden: Tensor, ids: Tensor, num_experts: int) -> int:
    """Each token is read once, and written once for each of its slots."""
    return hidden.nbytes * (1 + ids.shape[1]) + 2 * ids.nbytes


permute = op(
    inputs=inputs,
    cases=grid(tokens=[1, 64, 1024, 4096, 16384]),
    checks=[
        {"tokens": 0, "hidden": 24, "experts": 3, "top_k": 2},
        {"tokens": 9, "hidden": 1025, "experts": 6, "top_k": 3, "routing": "invalid", "dtype": torch.float32},
        {"tokens": 7, "hidden": 24, "experts": 1024, "top_k": 22, "routing": "skewed", "dtype": torch.float16},
    ],
    compare=compare,
    nbytes=nbytes,
    repeatable=False,  # the unused rows keep what the allocator left in them
    producer=router,
    contiguous="rows",
    table_case=public.table_case,
)(reference.permute)


@permute.impl
def auto(hidden: Tensor, ids: Tensor, num_experts: int) -> sk.Permutation:
    return sk.permute(hidden, ids, num_experts)


permute.impl(triton_impl.permute, name="triton", BLOCK=[1024, 2048], num_warps=[4, 8])
permute.impl(
    cuda_impl.permute,
    name="cuda",
    THREADS=[64, 128, 256, 1024],
    STREAM=[False, True],
    TWO_PASS=[False, True],
    where=lambda TWO_PASS, tokens, top_k: (tokens * top_k > 2**13) == TWO_PASS,
)


def _in_our_order(peer: Callable[..., Any], hidden: Tensor, ids: Tensor, num_experts: int) -> sk.Permutation:
    """Sort the peer's result, whose order within an expert is unspecified."""
    permuted, offsets, rows = peer(hidden=hidden, ids=ids, num_experts=num_experts)
    slots = ids.flatten().argsort(stable=True)
    ascending = rows[(ids.flatten().long() * len(rows) + rows).argsort()]
    return sk.Permutation(permuted[rows[slots]], offsets, rows.scatter(0, slots, ascending).view(ids.shape))


@permute.peer(requires="sgl_kernel", adapter=_in_our_order)
def sgl_kernel(hidden: Tensor, ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    import sgl_kernel

    count, width = ids.numel(), hidden.shape[1]
    offsets, tokens, rows = (ids.new_empty(size) for size in (num_experts + 1, count, count))
    product_sizes = [ids.new_empty((num_experts, 3)) for _ in range(2)]
    sgl_kernel.prepare_moe_input(ids, offsets, *product_sizes, tokens, rows, num_experts, width, width)
    return sgl_kernel.shuffle_rows(hidden, tokens, (count, width)), offsets, rows

"""`align_blocks`: its cases, config spaces and peer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe import align
from serving_kernels.moe.align import cuda_impl, empty_alignment, reference, triton_impl
from serving_kernels.tooling import cdiv

from ..declaring import grid, op
from ._moe import routed_ids
from ._producers import router


def inputs(
    tokens: int,
    experts: int = 256,
    top_k: int = 8,
    block_size: int = 64,
    routing: str = "even",
    dtype: torch.dtype = torch.int32,
) -> dict[str, Any]:
    ids = routed_ids(tokens, experts, top_k, routing).to(dtype)
    return {"ids": ids, "num_experts": experts, "block_size": block_size}


align_blocks = op(
    inputs=inputs,
    cases=grid(tokens=[1, 64, 512, 4096, 16384]),
    checks=[
        {"tokens": 0, "experts": 3, "top_k": 2, "block_size": 4},
        {"tokens": 67, "experts": 6, "top_k": 3, "block_size": 5, "routing": "invalid", "dtype": torch.int64},
        {"tokens": 40, "experts": 1024, "top_k": 10, "block_size": 16, "routing": "skewed"},
        {"tokens": 300, "experts": 40, "top_k": 1, "block_size": 1, "routing": "one expert"},
    ],
    cache="warm",  # the router has just written the ids
    producer=router,
    contiguous="rows",
    table_case=align.table_case,
)(reference.align_blocks)


@align_blocks.impl
def auto(ids: Tensor, num_experts: int, block_size: int) -> sk.Alignment:
    return sk.align_blocks(ids, num_experts, block_size)


align_blocks.impl(triton_impl.align_blocks, name="triton", TILE=[64, 128], PROGRAMS=[32, 128], num_warps=[4, 8])
align_blocks.impl(
    cuda_impl.align_blocks,
    name="cuda",
    WARPS=[4, 8, 16, 32],
    BLOCKS=[8, 32, 64, 128],
    TWO_PASS=[False, True],
    where=lambda TWO_PASS, tokens, top_k: not TWO_PASS or tokens * top_k > 2**12,
)


def _in_our_order(peer: Callable[..., Any], ids: Tensor, num_experts: int, block_size: int) -> sk.Alignment:
    """Sort the peer's result. It leaves the order within an expert, and everything past the count, unspecified."""
    slots, experts, count = peer(ids=ids, num_experts=num_experts, block_size=block_size)
    ours, filler = empty_alignment(ids, num_experts, block_size), ids.numel()
    places = torch.arange(len(ours.slots), device=ids.device)
    used = places < count
    experts = torch.where(used, experts[places // block_size], -1)
    slots = torch.where(used, slots[places], filler)
    order = (torch.where(used, experts.long(), num_experts) * (filler + 1) + slots).argsort()
    return sk.Alignment(slots[order], experts[::block_size], count)


@align_blocks.peer(requires="sgl_kernel", adapter=_in_our_order)
def sgl_kernel(ids: Tensor, num_experts: int, block_size: int) -> tuple[Tensor, ...]:
    import sgl_kernel

    # These are the buffer sizes that SGLang passes. The kernel's first bucket is for id -1.
    buckets, count = num_experts + 1, ids.numel()
    places = cdiv(count * block_size if count < buckets else count + buckets * (block_size - 1), 4) * 4
    sizes = (places, cdiv(places, block_size), 1, buckets + 1)
    *results, scratch = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
    sgl_kernel.moe_align_block_size(ids, buckets, block_size, *results, scratch, True)
    return tuple(results)

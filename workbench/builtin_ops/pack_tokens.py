"""`pack_tokens`: its cases and config space."""

from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.parallel import pack as public
from serving_kernels.parallel.messages import layout_of, parts_of
from serving_kernels.parallel.pack import reference, triton_impl

from ..checking import assert_close
from ..declaring import grid, op
from ._moe import routed_ids
from ._producers import router


def inputs(
    tokens: int,
    fp8: bool = False,
    hidden: int = 7168,
    experts: int = 256,
    top_k: int = 8,
    ranks: int = 8,
    capacity: int | None = None,
    routing: str = "even",
    dtype: torch.dtype = torch.bfloat16,
) -> dict[str, Any]:
    return {
        "hidden": torch.randn(tokens, hidden, dtype=dtype),
        "weights": torch.rand(tokens, top_k),
        "ids": routed_ids(tokens, experts, top_k, routing),
        "physical_experts": experts,
        "ranks": ranks,
        "capacity": capacity,
        "fp8": fp8,
    }


def compare(got: dict[str, Tensor], expected: dict[str, Tensor], inputs: dict[str, Any]) -> None:
    """Compare exactly, ignoring the padding of a message and whatever is not written in the spare ones."""
    hidden, top_k = inputs["hidden"], inputs["ids"].shape[1]
    layout = layout_of(hidden.shape[1], top_k, hidden.dtype, inputs["fp8"])
    written = int(expected["counts"].sum()) if inputs["capacity"] is None else None
    ours, theirs = (parts_of(each["messages"][:written], layout, hidden.dtype) for each in (got, expected))
    used = (theirs.ids >= 0).any(1)
    pairs = {name: (got[name], expected[name]) for name in ("counts", "rows")} | {
        "the messages' ids": (ours.ids, theirs.ids),
        "the messages' weights": (ours.weights, theirs.weights),
        "the messages' scales": (ours.scales[used], theirs.scales[used]),
        "the messages' values": (ours.values[used].float(), theirs.values[used].float()),
    }
    for name, pair in pairs.items():
        assert_close(*pair, rtol=0, atol=0, name=name)


def nbytes(
    hidden: Tensor, weights: Tensor, ids: Tensor, physical_experts: int, ranks: int, capacity: int | None, fp8: bool
) -> int:
    """Each token is read once, and written once for each rank that needs it."""
    owners = ids // (physical_experts // ranks)
    counts = (owners == torch.arange(ranks, device=ids.device)[:, None, None]).any(2).sum(1)
    layout = layout_of(hidden.shape[1], ids.shape[1], hidden.dtype, fp8)
    messages = int(counts.clamp(0, capacity).sum())
    return hidden.nbytes + weights.nbytes + 2 * ids.nbytes + messages * 4 * (layout.ids + layout.top_k)


def _router(weights: Tensor, ids: Tensor, physical_experts: int, **_: Any) -> None:
    router(ids, physical_experts, weights)


_SMALL = {"hidden": 24, "experts": 6, "top_k": 3, "ranks": 3}

pack_tokens = op(
    inputs=inputs,
    cases=grid(fp8=[False, True], tokens=[1, 128, 4096]) + grid(fp8=[False, True], tokens=128, capacity=128),
    checks=[
        _SMALL | {"tokens": 0, "capacity": 2},
        _SMALL | {"tokens": 5, "hidden": 1025, "routing": "invalid", "dtype": torch.float16},
        _SMALL | {"tokens": 5, "hidden": 131, "routing": "one expert", "capacity": 3, "fp8": True},
    ],
    compare=compare,
    nbytes=nbytes,
    repeatable=False,  # the spare rows keep what the allocator left in them
    producer=_router,
    contiguous="rows",
    table_case=public.table_case,
)(reference.pack_tokens)


@pack_tokens.impl
def auto(hidden: Tensor, **arguments: Any) -> sk.PackedTokens:
    return sk.pack_tokens(hidden, **arguments)


pack_tokens.impl(triton_impl.pack_tokens, name="triton", BLOCK=[1024, 2048, 4096, 8192], num_warps=[2, 4, 8])

"""`topk_postprocess` in Triton. The router's kernel also calls `finish_routing`, as its last step."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.sizes import cdiv
from ...runtime.triton import await_previous_kernel, launch_options
from ._types import PostProcess, Routing, Steps, empty_routing, steps_of


def kernel_arguments(post: PostProcess, out: Routing) -> tuple[tuple[Any, ...], Steps]:
    """The `post` and `STEPS` arguments of `finish_routing`."""
    # A tuple argument cannot carry None through a helper, so an output is the placeholder for absent tensors.
    optional = (post.to_physical, post.replica_counts, post.load, post.live_tokens)
    tensors = [out.ids if tensor is None else tensor for tensor in optional]
    return (*out, *tensors, post.shared_weight), steps_of(post, out.logical_ids.shape[1])


@triton.jit
def _to_physical(ids, rows, routed, table, counts, STEPS: tl.constexpr):
    known = routed & (ids >= 0) & (ids < STEPS.mapped_experts)
    entries = table + ids * STEPS.map_stride
    if STEPS.replicas > 0:
        count = tl.load(counts + ids, known, other=1).to(tl.int32)
        entries += rows % tl.minimum(tl.maximum(count, 1), STEPS.replicas)
    return tl.load(entries, known, other=-1).to(tl.int32)


@triton.jit
def _store_slots(out_weights, out_ids, slots, inside, weights, ids, live):
    tl.store(out_weights + slots, tl.where(live, weights, 0.0), inside)
    tl.store(out_ids + slots, tl.where(live, ids, -1), inside)


@triton.jit
def load_live_tokens(tokens, post, STEPS: tl.constexpr):
    """This is separate from `finish_routing` so that a kernel can start this load before its own work."""
    if STEPS.masked:
        tokens = tl.load(post[6])
    return tokens


@triton.jit
def finish_routing(weights, ids, rows, tokens, live_tokens, post, STEPS: tl.constexpr):
    """Post-process and store a tile. `rows` is [n, 1]; `weights` and `ids` are [n, STEPS.columns]."""
    out_weights, out_ids, logical_ids, table, counts, load, _, shared_weight = post
    columns = tl.arange(0, STEPS.columns)[None, :]
    routed = (rows < tokens) & (columns < STEPS.top_k)
    live = rows < live_tokens

    tl.store(logical_ids + rows.to(tl.int64) * STEPS.top_k + columns, ids, routed)
    if STEPS.mapped_experts > 0:
        ids = _to_physical(ids, rows, routed, table, counts, STEPS)
    if STEPS.counted_experts > 0:
        counted = routed & live & (ids >= 0) & (ids < STEPS.counted_experts)
        tl.atomic_add(load + ids, 1, counted, sem="relaxed")
    if STEPS.experts_per_rank > 0:
        ids = tl.where(ids >= 0, ids + STEPS.shared * (ids // STEPS.experts_per_rank), ids)

    first_slot = rows.to(tl.int64) * (STEPS.top_k + STEPS.shared)
    _store_slots(out_weights, out_ids, first_slot + columns, routed, weights, ids, live)
    if STEPS.shared > 0:
        # Shared experts get their own tile: one wider tile would change the order of the router's sum, and its bits.
        extra = tl.arange(0, STEPS.shared_columns)[None, :]
        inside = (rows < tokens) & (extra < STEPS.shared)
        slots = first_slot + STEPS.top_k + extra
        _store_slots(out_weights, out_ids, slots, inside, shared_weight, STEPS.first_shared + extra, live)


@triton.jit(do_not_specialize=["tokens"])
def _postprocess(
    weights, ids, weights_stride, ids_stride, tokens, post,
    STEPS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, STEPS.columns)[None, :]
    routed = (rows < tokens) & (columns < STEPS.top_k)
    await_previous_kernel(PDL)
    live_tokens = load_live_tokens(tokens, post, STEPS)
    tile_weights = tl.load(weights + rows.to(tl.int64) * weights_stride + columns, routed).to(tl.float32)
    tile_ids = tl.load(ids + rows.to(tl.int64) * ids_stride + columns, routed)
    if tile_ids.dtype == tl.int64:
        tile_ids = tl.where(tile_ids == tile_ids.to(tl.int32), tile_ids, -1).to(tl.int32)
    finish_routing(tile_weights, tile_ids, rows, tokens, live_tokens, post, STEPS)


def topk_postprocess(
    weights: torch.Tensor, ids: torch.Tensor, post: PostProcess, *, ROWS: int = 16, num_warps: int = 4, PDL: bool = True
) -> Routing:
    tokens, top_k = ids.shape
    out = empty_routing(ids, top_k, post)
    if tokens:
        _postprocess[(cdiv(tokens, ROWS),)](
            weights, ids, weights.stride(0), ids.stride(0), tokens, *kernel_arguments(post, out), ROWS,
            num_warps=num_warps, **launch_options(PDL, ids.device),
        )  # fmt: skip
    return out

"""The specification of `topk_postprocess`."""

import torch
from torch import Tensor

from ._types import PostProcess, Routing


def topk_postprocess(weights: Tensor, ids: Tensor, post: PostProcess) -> Routing:
    ids = torch.where(ids == ids.int(), ids, -1)  # an id too large for int32 must not wrap into a real one
    logical_ids = ids.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    live = rows < (len(ids) if post.live_tokens is None else post.live_tokens)

    ids = ids.long()
    if post.to_physical is not None:
        ids = _to_physical(ids, rows, post.to_physical, post.replica_counts)
    if post.load is not None:
        counted = live & (ids >= 0) & (ids < len(post.load))
        post.load.index_add_(0, (ids * counted).flatten(), counted.flatten().to(post.load.dtype))
    if post.shared_experts:
        weights, ids = _append_shared(weights, ids, post)
    weights, ids = torch.where(live, weights, 0), torch.where(live, ids, -1)
    return Routing(weights.contiguous(), ids.int().contiguous(), logical_ids)


def _to_physical(ids: Tensor, rows: Tensor, table: Tensor, counts: Tensor | None) -> Tensor:
    known = (ids >= 0) & (ids < len(table))
    ids = ids * known
    physical = table[ids] if counts is None else table[ids, rows % counts[ids].clamp(1, table.shape[1])]
    return torch.where(known, physical.long(), -1)


def _append_shared(weights: Tensor, ids: Tensor, post: PostProcess) -> tuple[Tensor, Tensor]:
    assert post.physical_experts is not None
    first = post.physical_experts
    if post.ep_size is not None and post.ep_rank is not None:
        per_rank = post.physical_experts // post.ep_size
        ids = torch.where(ids >= 0, ids + post.shared_experts * (ids // per_rank), ids)
        first = post.ep_rank * (per_rank + post.shared_experts) + per_rank
    shared_ids = (first + torch.arange(post.shared_experts, device=ids.device)).expand(len(ids), -1)
    shared_weights = weights.new_full(shared_ids.shape, post.shared_weight)
    return torch.cat([weights, shared_weights], 1), torch.cat([ids, shared_ids], 1)

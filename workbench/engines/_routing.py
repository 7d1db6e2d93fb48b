"""The expert ids that an engine's kernel is tuned on: random ones, or a model's own."""

import random
from typing import Any

import torch
from torch import Tensor

from ..builtin_ops import routed_ids
from ..commands import as_calls
from ..common import tensors_in
from ._layer import Layer


def recorded_ids(routing: Any, layer: Layer) -> list[Tensor]:
    """The [tokens, top_k] ids of each recorded call, without padded rows."""
    top_k = layer.top_k - layer.shared
    calls = [routing] if isinstance(routing, Tensor) else as_calls(routing)
    found = []
    for call in calls:
        integers = (t for t in tensors_in(call).values() if t.dtype in (torch.int32, torch.int64) and t.dim() == 2)
        # SGLang appends the fused shared expert to each row.
        if (ids := next((t for t in integers if t.shape[1] in (top_k, layer.top_k)), None)) is not None:
            routed = ids[:, :top_k].int().cpu()
            found.append(routed[(routed >= 0).all(1)])
    if not (found := [ids for ids in found if len(ids)]):
        raise ValueError(f"routing has no expert ids, which must be int32 or int64 of shape [tokens, {top_k}]")
    if (largest := max(int(ids.max()) for ids in found)) >= layer.routed_experts:
        raise ValueError(f"routing has the id {largest}, but the model has {layer.routed_experts} experts")
    return found


def batch_ids(layer: Layer, tokens: int, routing: str, recorded: list[Tensor]) -> Tensor:
    """Ids over all ranks' experts, numbered so that the busiest rank, for which the others wait, is the first."""
    top_k = layer.top_k - layer.shared
    if routing == "same experts":
        ids = torch.arange(top_k, dtype=torch.int32).repeat(tokens, 1)
    elif routing == "recorded":
        ids = _drawn(recorded, tokens).to(torch.get_default_device())
    else:
        ids = routed_ids(tokens, layer.routed_experts, top_k, routing)
    if layer.ep > 1:
        loads = ((ids // layer.experts)[..., None] == torch.arange(layer.ep)).sum((0, 1))
        ids = ((ids - loads.argmax() * layer.experts) % layer.routed_experts).int()
    return torch.cat([ids, ids.new_full((tokens, layer.shared), layer.routed_experts)], 1)


def _drawn(recorded: list[Tensor], tokens: int) -> Tensor:
    """A batch comes from one call. Each layer favours other experts, so a mixture would hide the skew."""
    if not recorded:
        raise ValueError("routing is 'recorded', but no recording was given")
    enough = min(tokens, max(map(len, recorded)))
    ids = random.choice([ids for ids in recorded if len(ids) >= enough])
    order = torch.randperm(len(ids), device="cpu")
    return ids[order[torch.arange(tokens, device="cpu") % len(ids)]]

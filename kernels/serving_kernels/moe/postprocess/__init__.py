"""Turn the logical experts that a router selected into the slots that an MoE layer dispatches."""

import torch

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ._types import MAX_SHARED_EXPERTS, MAX_SLOTS, PostProcess, Routing, checked_post, empty_routing


def table_case(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess) -> dict[str, Value]:
    return {"counted": post.load is not None, "top_k": ids.shape[1], "tokens": next_power_of_2(ids.shape[0])}


def _empty(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess) -> Routing:
    return empty_routing(ids, ids.shape[1], post)


@shipped_op(table_case=table_case, untuned="cuda", empty=_empty, optional_fields={"counted": False})
def topk_postprocess(weights: torch.Tensor, ids: torch.Tensor, post: PostProcess, *, backend: str = "auto") -> Routing:
    """Apply `post` to any router's `weights` and `ids` [tokens, top_k], which are left unchanged.

    `topk_route(..., post=post)` gives the same result without this second launch.
    """
    check.tensor("weights", weights, check.FLOATS, (2,))
    check.tensor("ids", ids, check.INTEGERS, (2,))
    if ids.shape != weights.shape:
        raise ValueError(f"ids has shape {list(ids.shape)} but weights has {list(weights.shape)}")
    if not 1 <= ids.shape[1] <= MAX_SLOTS:
        raise ValueError(f"ids has {ids.shape[1]} columns but must have 1 to {MAX_SLOTS}")
    return topk_postprocess.backends.run(backend, weights, ids, checked_post(post, experts=None))

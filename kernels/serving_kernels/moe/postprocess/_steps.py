"""The part of a `PostProcess` that is fixed for a deployment, and so compiled in."""

from typing import NamedTuple

from ...runtime.sizes import next_power_of_2
from ._types import PostProcess


class Steps(NamedTuple):
    """0 is off."""

    top_k: int
    columns: int  # top_k, rounded up to a tile
    mapped_experts: int
    replicas: int
    map_stride: int
    counted_experts: int
    shared: int
    shared_columns: int
    first_shared: int
    experts_per_rank: int
    masked: bool


def steps_of(post: PostProcess, top_k: int) -> Steps:
    table, shared = post.to_physical, post.shared_experts
    first_shared, per_rank = post.physical_experts if shared else 0, 0
    if first_shared and post.ep_size is not None and post.ep_rank is not None:
        per_rank = first_shared // post.ep_size
        first_shared = post.ep_rank * (per_rank + shared) + per_rank
    return Steps(
        top_k=top_k,
        columns=next_power_of_2(top_k),
        mapped_experts=0 if table is None else table.shape[0],
        replicas=0 if table is None or table.dim() == 1 else table.shape[1],
        map_stride=0 if table is None else table.stride(0),
        counted_experts=0 if post.load is None else post.load.shape[0],
        shared=shared,
        shared_columns=next_power_of_2(shared),
        first_shared=first_shared or 0,
        experts_per_rank=per_rank,
        masked=post.live_tokens is not None,
    )

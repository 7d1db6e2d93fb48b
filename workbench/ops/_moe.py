"""What the routing ops' declarations share: post-processing set-ups."""

import torch

import serving_kernels as sk


def post_process(post: str, tokens: int, experts: int) -> sk.PostProcess:
    """`post` is "none", "map+mask", or "all", which adds replicas, load counts and per-rank shared experts."""
    live = torch.tensor([tokens - tokens // 4], dtype=torch.int32)
    if post == "none":
        return sk.PostProcess()
    if post == "map+mask":
        return sk.PostProcess(to_physical=torch.randperm(experts), live_tokens=live)
    if post != "all":
        raise ValueError(f"post is {post!r} but must be 'none', 'map+mask' or 'all'")
    return sk.PostProcess(
        physical_experts=2 * experts,
        to_physical=torch.randperm(2 * experts).view(experts, 2),
        replica_counts=torch.randint(1, 3, (experts,)),
        live_tokens=live,
        shared_experts=2,
        shared_weight=0.4,
        ep_rank=1,
        ep_size=2,
        load=torch.randint(0, 100, (2 * experts,), dtype=torch.int32),
    )


def is_map_and_mask(post: sk.PostProcess) -> bool:
    has_both = post.to_physical is not None and post.live_tokens is not None
    return has_both and post.replica_counts is None and post.load is None and not post.shared_experts


def map_and_mask(
    weights: torch.Tensor, ids: torch.Tensor, to_physical: torch.Tensor, live_tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """As an engine writes it after a router of its own, whose ids it trusts."""
    dead = torch.arange(len(ids), device=ids.device)[:, None] >= live_tokens
    physical = to_physical[ids].int().masked_fill(dead, -1)
    # Masking the weights by the ids, rather than by `dead`, lets torch.compile make one kernel of both.
    return weights.masked_fill(physical < 0, 0), physical

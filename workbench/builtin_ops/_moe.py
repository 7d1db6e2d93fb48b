"""What the MoE ops' declarations share: routed ids and post-processing set-ups."""

import torch

import serving_kernels as sk


def popularity(experts: int) -> torch.Tensor:
    """A bias per expert that, added to normally distributed logits, sends most tokens to the same few experts."""
    return 6.0 / (1 + torch.randperm(experts) / 4)


def routed_ids(tokens: int, experts: int, top_k: int, routing: str) -> torch.Tensor:
    """`routing` is "even", "skewed", "one expert", or "invalid", in which some ids are negative or too large."""
    if routing not in ("even", "skewed", "one expert", "invalid"):
        raise ValueError(f"routing is {routing!r} but must be 'even', 'skewed', 'one expert' or 'invalid'")
    logits = torch.randn(tokens, experts)
    ids = (logits + popularity(experts) if routing == "skewed" else logits).topk(top_k).indices.int()
    if routing == "invalid":
        ids.view(-1)[::3], ids.view(-1)[1::7] = -1, experts
    return ids.fill_(experts // 2) if routing == "one expert" else ids


def post_process(post: str, tokens: int, experts: int) -> sk.PostProcess:
    """`post` is "none", "map+mask", "map+mask+count", or "all", which adds replicas and per-rank shared experts."""
    live = torch.tensor([tokens - tokens // 4], dtype=torch.int32)
    if post == "none":
        return sk.PostProcess()
    if post in ("map+mask", "map+mask+count"):
        load = torch.zeros(experts, dtype=torch.int32) if post == "map+mask+count" else None
        return sk.PostProcess(to_physical=torch.randperm(experts), live_tokens=live, load=load)
    if post != "all":
        raise ValueError(f"post is {post!r} but must be 'none', 'map+mask', 'map+mask+count' or 'all'")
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


def counts_load(post: str) -> bool:
    return post in ("map+mask+count", "all")


def is_map_and_mask(post: sk.PostProcess) -> bool:
    has_both = post.to_physical is not None and post.live_tokens is not None
    return has_both and post.replica_counts is None and not post.shared_experts


def map_and_mask(
    weights: torch.Tensor,
    ids: torch.Tensor,
    to_physical: torch.Tensor,
    live_tokens: torch.Tensor,
    load: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Map and mask in torch, as an engine does after its own router, whose ids it need not validate."""
    dead = torch.arange(len(ids), device=ids.device)[:, None] >= live_tokens
    mapped = to_physical[ids]
    physical = mapped.int().masked_fill(dead, -1)
    if load is not None:
        load.index_add_(0, mapped.flatten(), (physical >= 0).flatten().int())
    # Masking the weights by the ids, rather than by `dead`, lets torch.compile make one kernel of both.
    return weights.masked_fill(physical < 0, 0), physical

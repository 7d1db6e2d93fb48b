"""What the routing ops' declarations share: model shapes and post-processing set-ups."""

from typing import NamedTuple

import torch

import serving_kernels as sk
from serving_kernels.moe.route._rule import Rule


class Model(NamedTuple):
    experts: int
    biased: bool
    rule: Rule


MODELS = {
    "deepseek-v3": Model(256, True, Rule(8, "sigmoid", groups=8, top_groups=4, scale=2.5)),
    "deepseek-v2": Model(160, False, Rule(6, groups=8, top_groups=3, renormalize=False, scale=16.0)),
    "deepseek-v4-flash": Model(256, True, Rule(6, "sqrtsoftplus", scale=1.5)),
    "kimi-k2": Model(384, True, Rule(8, "sigmoid", scale=2.827)),
    "mixtral": Model(8, False, Rule(2)),
    "qwen3": Model(128, False, Rule(8)),
    "qwen3-next": Model(512, False, Rule(10)),
}


def model_named(name: str) -> Model:
    if name not in MODELS:
        raise ValueError(f"model is {name!r} but must be one of {', '.join(MODELS)}")
    return MODELS[name]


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

"""`topk_route` in CUDA C++: the launcher of route.cu."""

import math
from typing import Any

import torch

from ...runtime.cuda import multiprocessors, pack_width, shipped_kernel
from ...runtime.sizes import cdiv, next_power_of_2
from ..postprocess import PostProcess, Routing
from ..postprocess.cuda_impl import post_arguments
from ._outputs import Buffers, output_routing
from ._rule import Rule

_KERNEL = shipped_kernel("moe/route/route.cu", "route")

_RESIDENT_WARPS = 64
_SUBWARP_LANES = 8
# Up to this many tokens per SM, the kernel takes as long as one token does, however the tokens are distributed.
_LATENCY_BOUND_TOKENS = 8


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    # A large batch gets a few large blocks: they launch sooner, and every block must update every load counter.
    return {"WARPS": 16, "BLOCKS": 2} if case["tokens"] > 2048 else {}


def _group_lanes(experts: int, groups: int, lanes: int) -> int:
    """The number of lanes that hold one expert group, or 0 if that is not a whole power of two."""
    group_size, per_lane = experts // groups, cdiv(experts, lanes)
    count = next_power_of_2(group_size // per_lane)
    return count if count * per_lane == group_size else 0


def supports_subwarp(experts: int, rule: Rule, biased: bool) -> bool:
    """Whether the sub-warp kernels (subwarp.cuh) support this router."""
    needs_total = rule.scoring == "softmax" and (biased or rule.groups > 1 or not rule.renormalize)
    max_experts = {1: 512, _SUBWARP_LANES: 256}.get(rule.groups, 0)
    return rule.top_k <= _SUBWARP_LANES and experts % 32 == 0 and experts <= max_experts and not needs_total


def max_warps(experts: int, groups: int, lanes: int) -> int:
    """The warp limit per block: registers set it for sub-warps, and shared memory for groups that straddle lanes."""
    if lanes == _SUBWARP_LANES:
        return 16 if groups == 1 and experts <= 128 else 8
    return 32 if groups == 1 or _group_lanes(experts, groups, lanes) else 4


def _grid(tokens: int, per_block: int, max_per_sm: int, sms: int) -> int:
    """The grid size. A large batch gives every SM the same number of blocks, since the busiest SM sets the time."""
    blocks = cdiv(tokens, per_block)
    if tokens > _LATENCY_BOUND_TOKENS * sms:
        blocks += -blocks % sms
    return min(blocks, max_per_sm * sms)


def topk_route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    rule: Rule,
    post: PostProcess,
    buffers: Buffers | None = None,
    *,
    WARPS: int = 4,
    BLOCKS: int = 8,
    TALLY: bool = True,
    PDL: bool = True,
    LANES: int = 32,
) -> Routing:
    """`BLOCKS` caps the blocks per SM. `LANES=8` gives each token a sub-warp of 8 lanes, if the rule supports that."""
    tokens, experts = logits.shape
    out = output_routing(buffers, logits, rule.top_k, post)
    if not tokens:
        return out
    lanes = _SUBWARP_LANES if LANES < 32 and supports_subwarp(experts, rule, bias is not None) else 32
    per_lane, warps = cdiv(experts, lanes), min(WARPS, max_warps(experts, rule.groups, lanes))
    # If the config asks for sub-warps but the rule needs a warp per token, the tuned grid would be too small.
    max_per_sm = (_RESIDENT_WARPS if lanes == 32 and LANES < 32 else WARPS * BLOCKS) // warps
    blocks = _grid(tokens, 32 * warps // lanes, max_per_sm, multiprocessors(logits.device))
    arguments, defines = post_arguments(post, out, 32 * warps, TALLY)
    defines |= {
        "LANES": lanes,
        "LOGIT": logits.dtype,
        "BIAS": logits.dtype if bias is None else bias.dtype,
        "WIDTH": math.gcd(per_lane, pack_width(logits)),
        "BIAS_WIDTH": 1 if bias is None else math.gcd(per_lane, pack_width(bias)),
        "EXPERTS": experts,
        "GROUPS": rule.groups,
        "TOP_GROUPS": rule.top_groups,
        "GROUP_LANES": _group_lanes(experts, rule.groups, lanes),
        "SCORING": rule.scoring.upper(),
        "BIASED": bias is not None,
        "TAGGED": logits.itemsize == 2 and bias is None and rule.groups == 1,
        "CAPPED": rule.softcap > 0,
        "RENORMALIZE": rule.renormalize,
    }
    _KERNEL.launch(
        blocks, 32 * warps,
        logits, bias, logits.stride(0), *divmod(tokens, blocks), rule.scale, rule.softcap, *arguments,
        defines=defines, dependent=PDL,
    )  # fmt: skip
    return out

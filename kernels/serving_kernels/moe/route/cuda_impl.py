"""`topk_route` in CUDA C++: the launcher of route.cu."""

import math
from typing import Any

import torch

from ...runtime.cuda import multiprocessors, pack_width, shipped_kernel
from ...runtime.sizes import cdiv, next_power_of_2
from ..postprocess import PostProcess, Routing
from ..postprocess.cuda_impl import post_arguments
from ._outputs import Buffers, routing_in
from ._rule import Rule

_KERNEL = shipped_kernel("moe/route/route.cu", "route")

_RESIDENT_WARPS = 64
_TEAM = 8
# Up to this many tokens for each multiprocessor, the time is one token's, however they are spread.
_LIGHT_LOAD = 8


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    # Few, large blocks start sooner, and each block adds to every load counter.
    return {"WARPS": 16, "BLOCKS": 2} if case["tokens"] > 2048 else {}


def _group_lanes(experts: int, groups: int, lanes: int) -> int:
    group_size, per_lane = experts // groups, cdiv(experts, lanes)
    count = next_power_of_2(group_size // per_lane)
    return count if count * per_lane == group_size else 0


def suits_teams(experts: int, rule: Rule, biased: bool) -> bool:
    """Whether team.cuh takes this router."""
    needs_total = rule.scoring == "softmax" and (biased or rule.groups > 1 or not rule.renormalize)
    most_experts = {1: 512, _TEAM: 256}.get(rule.groups, 0)
    return rule.top_k <= _TEAM and experts % 32 == 0 and experts <= most_experts and not needs_total


def most_warps(experts: int, groups: int, lanes: int) -> int:
    """In a block. Groups that are not whole lanes of a warp take shared memory, and a team's long share registers."""
    if lanes == _TEAM:
        return 16 if groups == 1 and experts <= 128 else 8
    return 32 if groups == 1 or _group_lanes(experts, groups, lanes) else 4


def _grid(tokens: int, per_block: int, most_each: int, processors: int) -> int:
    """A large batch gives every multiprocessor as many blocks, since the fullest one sets the time."""
    blocks = cdiv(tokens, per_block)
    if tokens > _LIGHT_LOAD * processors:
        blocks += -blocks % processors
    return min(blocks, most_each * processors)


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
    """`BLOCKS` is the most blocks for each multiprocessor. `LANES=8` gives a token 8 lanes, if its rule allows."""
    tokens, experts = logits.shape
    out = routing_in(buffers, logits, rule.top_k, post)
    if not tokens:
        return out
    lanes = _TEAM if LANES < 32 and suits_teams(experts, rule, bias is not None) else 32
    per_lane, warps = cdiv(experts, lanes), min(WARPS, most_warps(experts, rule.groups, lanes))
    # A grid that was tuned for teams is too small for a warp a token.
    most_each = (_RESIDENT_WARPS if lanes == 32 and LANES < 32 else WARPS * BLOCKS) // warps
    blocks = _grid(tokens, 32 * warps // lanes, most_each, multiprocessors(logits.device))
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

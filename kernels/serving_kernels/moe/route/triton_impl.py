"""`topk_route` in Triton: one warp scores, selects and post-processes a few tokens."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.sizes import cdiv, next_power_of_2
from ...runtime.triton import NEVER, await_previous_kernel, from_key, launch_options, to_key
from ..postprocess import PostProcess, Routing
from ..postprocess.triton_impl import finish_routing, kernel_arguments, load_live_tokens
from ._outputs import Buffers, output_routing
from ._rule import Rule
from ._score_kernels import capped, replace_nan, score, softmax_terms
from ._select_kernels import drop_losing_groups, largest


@triton.jit
def _expert_at(columns, GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr):
    """Map columns to expert ids. Tile sizes are powers of two, so each group is padded to SPAN columns."""
    if GROUP_SIZE != SPAN:
        columns = columns // SPAN * GROUP_SIZE + columns % SPAN
    return columns


@triton.jit
def _load_logits(pointers, mask):
    return replace_nan(tl.load(pointers, mask).to(tl.float32), -float("inf"))


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits, bias, stride, tokens, scale, post, STEPS: tl.constexpr,
    RULE: tl.constexpr, GROUP_SIZE: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    SCORING: tl.constexpr = RULE.scoring
    RANK_LOGITS: tl.constexpr = bias is None and RULE.groups == 1
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    # Rows past the end read the last one again, and store nothing.
    row_starts = logits + tl.minimum(rows, tokens - 1).to(tl.int64) * stride
    columns = tl.arange(0, COLUMNS)[None, :]
    if RULE.groups == 1:
        experts, valid = columns, columns < GROUP_SIZE
    else:
        experts = _expert_at(columns, GROUP_SIZE, SPAN)
        valid = (columns < RULE.groups * SPAN) & (columns % SPAN < GROUP_SIZE)
    routed = tl.arange(0, STEPS.columns)[None, :] < RULE.top_k
    await_previous_kernel(PDL)
    live_tokens = load_live_tokens(tokens, post, STEPS)

    values = _load_logits(row_starts + experts, valid)
    z = capped(values, RULE.softcap)
    row_max, total = 0.0, 1.0
    if SCORING == "softmax" and not (RANK_LOGITS and RULE.renormalize):
        row_max, total = softmax_terms(z, valid)
    if not RANK_LOGITS:
        values = score(z, row_max, total, SCORING)
    if bias is not None:
        values = replace_nan(values + tl.load(bias + experts, valid).to(tl.float32), -float("inf"))

    keys = tl.where(valid, to_key(values), NEVER)
    if RULE.top_groups < RULE.groups:
        keys = drop_losing_groups(keys, RULE.groups, RULE.top_groups, SPAN, bias is not None and GROUP_SIZE > 1)
    top_keys, ids = largest(keys, RULE.top_k, STEPS.columns)
    if RULE.groups > 1:
        ids = _expert_at(ids, GROUP_SIZE, SPAN)

    # Scoring the k winners again is cheaper than carrying every score through the selection.
    if RANK_LOGITS:
        winners = capped(from_key(top_keys), RULE.softcap)
        if SCORING == "softmax" and RULE.renormalize:
            # The row maximum is the first winner and the softmax sum cancels, so the other experts need no exp.
            row_max = capped(from_key(tl.max(keys, 1, keep_dims=True)), RULE.softcap)
    else:
        winners = capped(_load_logits(row_starts + ids, routed), RULE.softcap)
    weights = tl.where(routed, score(winners, row_max, total, SCORING), 0.0)
    if RULE.renormalize:
        weights = weights / (tl.sum(weights, 1, keep_dims=True) + 1e-20)
    finish_routing(replace_nan(weights * scale, 0.0), ids, rows, tokens, live_tokens, post, STEPS)


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    # A GPU starts about one block per nanosecond, which would limit a large batch at one token per block.
    return {"ROWS": 2 if case["tokens"] > 2048 else 1}


def topk_route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    rule: Rule,
    post: PostProcess,
    buffers: Buffers | None = None,
    *,
    ROWS: int = 1,
    num_warps: int = 1,
    PDL: bool = True,
) -> Routing:
    tokens, experts = logits.shape
    out = output_routing(buffers, logits, rule.top_k, post)
    group_size = experts // rule.groups
    span = next_power_of_2(group_size)
    # If the soft cap's multiply were fused into the following subtraction, row_max - row_max would not be 0.
    options = launch_options(PDL, logits.device) | {"enable_fp_fusion": not rule.softcap}
    if tokens:
        # The scale is passed at run time, so that a new value does not trigger a compile.
        _route[(cdiv(tokens, ROWS),)](
            logits, bias, logits.stride(0), tokens, rule.scale, *kernel_arguments(post, out),
            rule._replace(scale=1.0), group_size, span, span * next_power_of_2(rule.groups), ROWS,
            num_warps=num_warps, **options,
        )  # fmt: skip
    return out

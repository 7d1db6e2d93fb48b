"""Replacements for SGLang's routers, its `moe_align_block_size` and its `fused_experts`."""

import functools
from typing import Any, Protocol

import torch

from ..moe import experts as moe_experts
from ..moe.align import MAX_EXPERTS, align_blocks
from ..moe.postprocess import PostProcess, topk_postprocess
from ..moe.route import Rule, topk_route
from ..runtime import arguments as check
from ..runtime.sizes import cdiv
from ._experts import refuse, require_block_scales
from ._row_bias import route_with_row_bias
from ._shared import biased_logits, check_same_tokens, check_shape, resize_alignment, unit_stride

__all__ = ["biased_grouped_topk", "fused_experts", "moe_align_block_size", "moe_fused_gate"]

# The epsilon that `topk_route` adds to the sum of the weights when it renormalises.
_OUR_EPSILON = 1e-20
# PostProcess's checks would otherwise be a large share of a call's host time.
_cached_post = functools.lru_cache(maxsize=64, typed=True)(PostProcess)


class _DpPadRows(Protocol):
    """What SGLang passes as `dp_pad_rows`. Setting `masked` tells it to skip its own masking launch."""

    real_rows: torch.Tensor
    masked: bool


def moe_fused_gate(
    scores: torch.Tensor,
    bias: torch.Tensor | None,
    topk: int,
    scoring_func: str = "sigmoid",
    num_fused_shared_experts: int = 0,
    renormalize: bool = True,
    routed_scaling_factor: float | None = 1.0,
    apply_routed_scaling_factor_on_output: bool | None = False,
    moe_softcapping: float = 0.0,
    num_expert_group: int = 1,
    topk_group: int = 1,
    *,
    bias_alt: torch.Tensor | None = None,
    input_ids: torch.Tensor | None = None,
    bias_alt_token_id: int | None = None,
    num_token_non_padded: torch.Tensor | None = None,
    dp_real_rows: torch.Tensor | None = None,
    renormalize_epsilon: float = 0.0,
    packed_out: torch.Tensor | None = None,
    sqrtsoftplus_log1p: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Select each token's experts, and return their weights and ids, both [tokens, topk].

    The last `num_fused_shared_experts` columns are shared experts. With softmax, the bias is added to the soft-capped
    logits; with other scorings it changes only the selection. `sqrtsoftplus_log1p` is ignored: it chooses between
    two roundings of the same function, and one kernel serves both.

    Padding rows get id -1 and weight 0. They are the rows from `num_token_non_padded` on, and those that `dp_real_rows`
    marks: each data-parallel rank owns an equal run of rows, of which the first `dp_real_rows[rank]` are real.
    """
    scores, scoring, softcap = unit_stride(scores), scoring_func.lower(), 0.0
    if scoring == "softmax":
        softcap = abs(moe_softcapping)  # SGLang applies the soft cap only to softmax
        if num_expert_group > 1:
            raise NotImplementedError("num_expert_group above 1 is not supported with scoring_func='softmax'")
    elif bias is None:
        raise ValueError(f"bias is None, which needs scoring_func='softmax', not {scoring_func!r}")
    routed = _routed_slots(topk, num_fused_shared_experts)
    if packed_out is not None:
        check_shape("packed_out", packed_out, (scores.shape[0], topk), scores.device)
        check.one_of("packed_out.dtype", packed_out.dtype, (torch.int32,))
    if input_ids is not None:
        if bias is None or bias_alt is None or bias_alt_token_id is None:
            raise ValueError("input_ids needs bias, bias_alt and bias_alt_token_id")
        check_shape("input_ids", input_ids, (scores.shape[0],), scores.device)
        check_shape("bias_alt", bias_alt, bias.shape, scores.device)

    scale, weight = _scale_and_shared_weight(routed_scaling_factor, apply_routed_scaling_factor_on_output)
    custom_epsilon = renormalize and renormalize_epsilon > 0 and renormalize_epsilon != _OUR_EPSILON
    post = None
    if num_fused_shared_experts or num_token_non_padded is not None:
        build = _cached_post if num_token_non_padded is None and not torch.compiler.is_compiling() else PostProcess
        post = build(live_tokens=num_token_non_padded, shared_experts=num_fused_shared_experts, shared_weight=weight)

    def route(bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        logits, cap = scores, softcap
        if scoring == "softmax" and bias is not None:
            logits, cap, bias = biased_logits(scores, softcap, "bias", bias), 0.0, None
        return topk_route(
            logits,
            routed,
            scoring=scoring,
            bias=unit_stride(bias),
            groups=num_expert_group if num_expert_group > 1 else 1,
            top_groups=topk_group if num_expert_group > 1 else 1,
            renormalize=bool(renormalize) and not custom_epsilon,
            scale=1.0 if custom_epsilon else scale,
            softcap=cap,
            post=post,
        )[:2]

    weights, ids = route(bias)
    if input_ids is not None:
        assert bias_alt_token_id is not None
        other_weights, other_ids = route(bias_alt)
        other = (input_ids == bias_alt_token_id)[:, None]
        weights, ids = torch.where(other, other_weights, weights), torch.where(other, other_ids, ids)
    if custom_epsilon:
        selected = weights[:, :routed]
        selected.div_(selected.sum(1, keepdim=True) + renormalize_epsilon).mul_(scale)
    if dp_real_rows is not None:
        _mask_padding(weights, ids, "dp_real_rows", dp_real_rows)
    if packed_out is not None:
        packed_out.copy_(weights.bfloat16().view(torch.int16)).bitwise_and_(0xFFFF).add_(ids, alpha=1 << 16)
    return weights, ids


def _routed_slots(topk: int, shared: int) -> int:
    if topk <= shared:
        raise ValueError(f"topk is {topk} but must exceed num_fused_shared_experts, {shared}")
    return topk - shared


def _scale_and_shared_weight(factor: float | None, in_router: bool | None) -> tuple[float, float]:
    factor = 1.0 if factor is None else factor
    if in_router:
        return factor, 1.0
    # The caller scales the layer's output if the router does not, and that must cancel for shared experts.
    return 1.0, 1 / factor if factor else 1.0


def _mask_padding(weights: torch.Tensor, ids: torch.Tensor, name: str, real_rows: torch.Tensor) -> None:
    """Empty each rank's padding rows. The counts stay on the device, so a captured graph sees them change."""
    check.tensor(name, unit_stride(real_rows), check.INTEGERS, (1,), ids.device)
    tokens, ranks = ids.shape[0], real_rows.shape[0]
    if not ranks or tokens % ranks:
        raise ValueError(f"{name} has {ranks} ranks, which cannot share {tokens} rows equally")
    is_padding = (torch.arange(tokens // ranks, device=ids.device) >= real_rows[:, None]).view(tokens, 1)
    weights.masked_fill_(is_padding, 0)
    ids.masked_fill_(is_padding, -1)


def biased_grouped_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool | None = False,
    dp_pad_rows: _DpPadRows | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Select each token's experts by biased sigmoid score, and return weights and ids as `moe_fused_gate` does.

    `correction_bias` is [experts] or [tokens, experts]. `dp_pad_rows.real_rows` acts as `moe_fused_gate`'s
    `dp_real_rows`, and `dp_pad_rows.masked` is set to True.
    """
    check_same_tokens(hidden_states, gating_output)
    if topk_group is None and (num_expert_group or 1) > 1:
        raise ValueError(f"topk_group is None but is needed to choose among {num_expert_group} groups")
    if dp_pad_rows is not None and not hasattr(dp_pad_rows, "real_rows"):
        raise TypeError(f"dp_pad_rows is {type(dp_pad_rows).__name__} but must have `real_rows` and `masked`")
    groups = num_expert_group or 1
    top_groups = 1 if topk_group is None or groups == 1 else topk_group
    if correction_bias.dim() == 2:
        scale, weight = _scale_and_shared_weight(routed_scaling_factor, apply_routed_scaling_factor_on_output)
        rule = Rule(_routed_slots(topk, num_fused_shared_experts), "sigmoid", groups, top_groups, renormalize, scale)
        weights, ids = route_with_row_bias(unit_stride(gating_output), unit_stride(correction_bias), rule)
        if num_fused_shared_experts:
            post = PostProcess(gating_output.shape[1], shared_experts=num_fused_shared_experts, shared_weight=weight)
            weights, ids = topk_postprocess(weights, ids, post)[:2]
    else:
        weights, ids = moe_fused_gate(
            gating_output,
            correction_bias,
            topk,
            num_fused_shared_experts=num_fused_shared_experts,
            renormalize=renormalize,
            routed_scaling_factor=routed_scaling_factor,
            apply_routed_scaling_factor_on_output=apply_routed_scaling_factor_on_output,
            num_expert_group=groups,
            topk_group=top_groups,
        )
    if dp_pad_rows is not None:
        _mask_padding(weights, ids, "dp_pad_rows.real_rows", dp_pad_rows.real_rows)
        dp_pad_rows.masked = True
    return weights, ids


def moe_align_block_size(
    topk_ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    ignore_invalid_expert: bool = False,
    *,
    return_inactive_prefix_count: bool = False,
    pad_expert_ids: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sort slots by expert into padded blocks, and return `sorted_token_ids`, `expert_ids` and `num_tokens_post_pad`.

    Slots with id -1 come first, in blocks of expert -1, unless `ignore_invalid_expert` drops them.
    `return_inactive_prefix_count` appends the number of those blocks to the count.
    """
    topk_ids = unit_stride(topk_ids)
    check.tensor("topk_ids", topk_ids, check.INTEGERS, (2,))
    buckets, count = check.integer("num_experts", num_experts, 1) + 1, topk_ids.numel()
    if buckets > MAX_EXPERTS:
        raise NotImplementedError(f"num_experts is {num_experts} but at most {MAX_EXPERTS - 1} are supported")
    if not ignore_invalid_expert:
        # One extra, empty bucket makes our buffers as long as SGLang's, so that they need not be copied.
        alignment = align_blocks(topk_ids + 1, min(buckets + 1, MAX_EXPERTS), block_size)
    elif return_inactive_prefix_count or pad_expert_ids:
        raise ValueError("ignore_invalid_expert excludes return_inactive_prefix_count and pad_expert_ids")
    else:
        alignment = align_blocks(topk_ids, num_experts, block_size)

    length = count * block_size if count < buckets else count + buckets * (block_size - 1)
    slots, experts = resize_alignment(alignment, cdiv(length, 4) * 4, block_size, filler=count)
    total = alignment.padded_count
    if return_inactive_prefix_count:
        total = torch.cat([total, (experts == 0).sum(0, keepdim=True, dtype=torch.int32)])
    if not ignore_invalid_expert:
        experts.sub_(1)
    if pad_expert_ids:
        experts.clamp_(min=-1)
    return slots, experts, total


def fused_experts(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_output: tuple[torch.Tensor, torch.Tensor, Any],
    moe_runner_config: Any,
    b1: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    w1_zp: torch.Tensor | None = None,
    w2_zp: torch.Tensor | None = None,
    a1_scale: torch.Tensor | None = None,
    a2_scale: torch.Tensor | None = None,
    block_shape: list[int] | None = None,
    a1_q: torch.Tensor | None = None,
    fuse_swiglu_interleaved: bool = False,
) -> torch.Tensor:
    """Run the experts `w1` and `w2`, in 16 bits or block fp8, and return each token's weighted sum.

    `moe_runner_config` is SGLang's `MoeRunnerConfig`. With its `inplace`, the result overwrites `hidden_states`.
    """
    config, (weights, ids, _) = moe_runner_config, topk_output
    refuse(use_int8_w8a8=use_int8_w8a8, use_int8_w8a16=use_int8_w8a16, use_int4_w4a16=use_int4_w4a16)
    refuse(per_channel_quant=per_channel_quant, w1_zp=w1_zp, w2_zp=w2_zp)
    refuse(a1_q=a1_q, a1_scale=a1_scale, a2_scale=a2_scale)
    refuse(no_combine=config.no_combine, apply_router_weight_on_input=config.apply_router_weight_on_input)
    if use_fp8_w8a8:
        require_block_scales(block_shape)
    activation = _activation(config)
    experts = moe_experts.Experts(
        w1, w2, gate_up_scale=w1_scale, down_scale=w2_scale, gate_up_bias=b1, down_bias=b2, activation=activation,
        interleaved=config.gate_up_interleaved if activation == "gpt_oss" else fuse_swiglu_interleaved,
    )  # fmt: skip
    if config.routed_scaling_factor not in (None, 1):
        weights = weights.float() * config.routed_scaling_factor
    return moe_experts.fused_experts(
        hidden_states, experts, weights, ids, out=hidden_states if config.inplace else None
    )


def _activation(config: Any) -> str:
    """SGLang describes gpt-oss's activation as SiLU with an alpha and a limit."""
    refuse(swiglu_limit=config.swiglu_limit)
    given = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if config.is_gated and given == ("silu", moe_experts.GPT_OSS_ALPHA, moe_experts.GPT_OSS_LIMIT):
        return "gpt_oss"
    if config.is_gated and given[0] in ("silu", "gelu", "gelu_tanh") and given[1:] == (None, None):
        return config.activation
    raise NotImplementedError(
        f"the activation is {given[0]!r} with is_gated={config.is_gated}, gemm1_alpha={given[1]} and "
        f"gemm1_clamp_limit={given[2]}, but only gated 'silu', 'gelu' and 'gelu_tanh', and gpt-oss's, are supported"
    )

"""Replacements for functions under `vllm.model_executor.layers.fused_moe`."""

from typing import Any

import torch

from ..moe import experts as moe_experts
from ..moe.align import align_blocks
from ..moe.postprocess import PostProcess, topk_postprocess
from ..moe.route import topk_route
from ..runtime import arguments as check
from ..runtime.sizes import cdiv
from ._experts import refuse, require_block_scales
from ._shared import check_same_tokens, check_shape, resize_alignment, unit_stride

__all__ = ["fused_experts", "fused_topk", "grouped_topk", "moe_align_block_size"]

_SCORINGS = ("softmax", "sigmoid")
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "gpt_oss"}


def grouped_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Select each token's experts from its best groups, and return their weights, which are always scaled, and ids.

    The bias changes only the selection. Rows that `is_padding` marks get weight 0 and id -1.
    """
    check_same_tokens(hidden_states, gating_output)
    check.one_of("scoring_func", scoring_func, _SCORINGS)
    if not (num_expert_group and topk_group):
        raise ValueError(
            f"num_expert_group is {num_expert_group} and topk_group is {topk_group}, but both must be at least 1"
        )
    if is_padding is not None:
        check_shape("is_padding", is_padding, (gating_output.shape[0],), gating_output.device)
        check.one_of("is_padding.dtype", is_padding.dtype, (torch.bool,))
    weights, ids, _ = topk_route(
        unit_stride(gating_output),
        topk,
        scoring=scoring_func,
        bias=unit_stride(e_score_correction_bias),
        groups=num_expert_group,
        top_groups=topk_group,
        renormalize=renormalize,
        scale=routed_scaling_factor,
    )
    if is_padding is not None:
        padded = is_padding[:, None]
        weights.masked_fill_(padded, 0)
        ids.masked_fill_(padded, -1)
    return weights, ids


def fused_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str = "softmax",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Select each token's experts, and return weights, ids and `token_expert_indices` ([t, j] is j * tokens + t)."""
    check_same_tokens(hidden_states, gating_output)
    check.one_of("scoring_func", scoring_func, _SCORINGS)
    if indices_type not in (None, torch.int32, torch.uint32, torch.int64):
        raise NotImplementedError(f"indices_type is {indices_type} but only int32, uint32 and int64 are supported")
    weights, ids, _ = topk_route(gating_output, topk, scoring=scoring_func, renormalize=renormalize)
    sources = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).as_strided(ids.shape, (1, ids.shape[0]))
    if indices_type is not None:
        ids = ids.long() if indices_type == torch.int64 else ids.view(indices_type)
    return weights, ids, sources.contiguous()


def moe_align_block_size(
    topk_ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    expert_map: torch.Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Sort slots by expert into padded blocks, and return `sorted_token_ids`, `expert_ids` and `num_tokens_post_pad`.

    `return_scatter_idx` appends `scatter_idx`. Ids outside [0, num_experts) are dropped. `expert_map` relabels the
    blocks after the sort; with `ignore_invalid_experts` it maps the ids before it, which drops other ranks' slots.
    """
    ids = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
    if expert_map is not None:
        check_shape("expert_map", expert_map, (num_experts,), ids.device)
        if ignore_invalid_experts:
            unused_weights = torch.empty_like(ids, dtype=torch.float32)
            ids = topk_postprocess(unused_weights, ids, PostProcess(to_physical=expert_map)).ids
        elif return_scatter_idx:
            raise ValueError("return_scatter_idx with an expert_map needs ignore_invalid_experts")

    alignment, count = align_blocks(ids, num_experts, block_size), ids.numel()
    length = count * block_size if count < num_experts else count + num_experts * (block_size - 1)
    if pad_sorted_ids:
        length = cdiv(length, block_size) * block_size
    slots, experts = resize_alignment(alignment, length, block_size, filler=count)
    if expert_map is not None and not ignore_invalid_experts:
        experts = expert_map[experts]
    if not return_scatter_idx:
        return slots, experts, alignment.padded_count
    kept = ((ids >= 0) & (ids < num_experts)).flatten()
    scatter_idx = torch.where(kept, torch.arange(count, dtype=torch.int32, device=ids.device), -1)
    return slots, experts, alignment.padded_count, scatter_idx[:, None]


def fused_experts(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: torch.Tensor | None = None,
    quant_config: Any = None,
) -> torch.Tensor:
    """Run the experts `w1` and `w2`, in 16 bits or block fp8, and return each token's weighted sum.

    `activation` is vLLM's `MoEActivation` or its value, and `quant_config` its `FusedMoEQuantConfig`. `expert_map`
    gives each global id's index in `w1`, or -1 if another rank has that expert.
    """
    refuse(apply_router_weight_on_input=apply_router_weight_on_input)
    if (name := getattr(activation, "value", activation)) not in _ACTIVATIONS:
        raise NotImplementedError(f"activation is {name!r} but only {', '.join(_ACTIVATIONS)} are supported")
    extras = {} if quant_config is None else _scales_and_biases(quant_config)
    experts = moe_experts.Experts(w1, w2, **extras, activation=_ACTIVATIONS[name], interleaved=name == "swigluoai")
    ids = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
    if expert_map is not None:
        if global_num_experts != -1:
            check_shape("expert_map", expert_map, (global_num_experts,), ids.device)
        ids = topk_postprocess(topk_weights, ids, PostProcess(to_physical=expert_map)).ids
    return moe_experts.fused_experts(hidden_states, experts, topk_weights, ids)


def _scales_and_biases(config: Any) -> dict[str, Any]:
    refuse(use_int8_w8a8=config.use_int8_w8a8, use_int8_w8a16=config.use_int8_w8a16, ocp_mx_scheme=config.ocp_mx_scheme)
    refuse(use_int4_w4a16=config.use_int4_w4a16, use_fp8_w8a16=config.use_fp8_w8a16)
    refuse(w1_zp=config.w1_zp, w2_zp=config.w2_zp, a1_scale=config.a1_scale, a2_scale=config.a2_scale)
    if config.use_fp8_w8a8:
        require_block_scales(config.block_shape)
    scales = {"gate_up_scale": config.w1_scale, "down_scale": config.w2_scale}
    return scales | {"gate_up_bias": config.w1_bias, "down_bias": config.w2_bias}

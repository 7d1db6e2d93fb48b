"""Replacements for functions of `sgl_kernel`. All of them write to their arguments and return nothing."""

import torch

from ..grammar.bitmask import apply_bitmask
from ..moe.reduce import sum_reduce
from ..moe.route import topk_route
from ._shared import Indices, biased_logits, unit_stride, usable_indices

__all__ = ["apply_token_bitmask_inplace_cuda", "moe_sum", "moe_sum_reduce", "topk_sigmoid", "topk_softmax"]


def moe_sum_reduce(input_tensor: torch.Tensor, output_tensor: torch.Tensor, routed_scaling_factor: float = 0) -> None:
    """Sum each token's expert outputs and scale the sum. As in `sgl_kernel`, the default factor of 0 gives zeros."""
    sum_reduce(input_tensor, scale=routed_scaling_factor, out=output_tensor)


def moe_sum(input_tensor: torch.Tensor, output_tensor: torch.Tensor) -> None:
    """Sum each token's expert outputs, from [tokens, top_k, hidden] to [tokens, hidden]."""
    sum_reduce(input_tensor, out=output_tensor)


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: torch.Tensor | None = None,
) -> None:
    """Select each token's top-k experts by softmax score, where k is the width of `topk_weights` and `topk_ids`.

    The bias is added to the soft-capped logits, so it also changes the weights.
    """
    softcap = abs(moe_softcapping)
    if correction_bias is not None:
        gating_output, softcap = biased_logits(gating_output, softcap, "correction_bias", correction_bias), 0.0
    top_k, out = topk_weights.shape[-1], (topk_weights, topk_ids)
    topk_route(gating_output, top_k, renormalize=renormalize, softcap=softcap, out=out)


def topk_sigmoid(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    correction_bias: torch.Tensor | None = None,
) -> None:
    """Select each token's top-k experts by sigmoid score, where k is the width of `topk_weights` and `topk_ids`.

    The bias changes which experts are selected, but not their weights.
    """
    top_k, out = topk_weights.shape[-1], (topk_weights, topk_ids)
    bias = unit_stride(correction_bias)
    topk_route(gating_output, top_k, scoring="sigmoid", bias=bias, renormalize=renormalize, out=out)


def apply_token_bitmask_inplace_cuda(logits: torch.Tensor, bitmask: torch.Tensor, indices: Indices = None) -> None:
    """Set the logits of banned tokens to -inf, in place. Columns past the end of the mask are left alone."""
    apply_bitmask(logits, bitmask, indices=usable_indices(indices, logits), tail="keep")

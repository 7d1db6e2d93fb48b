"""Stand-ins for functions of `sgl_kernel`. All of them write to their arguments and return nothing."""

import torch

from ..grammar.bitmask import apply_bitmask
from ..moe.reduce import sum_reduce
from ..moe.route import topk_route
from ._indices import Indices, reachable
from ._routing import biased_logits

__all__ = ["apply_token_bitmask_inplace_cuda", "moe_sum", "moe_sum_reduce", "topk_sigmoid", "topk_softmax"]


def moe_sum_reduce(input_tensor: torch.Tensor, output_tensor: torch.Tensor, routed_scaling_factor: float = 0) -> None:
    """Sum each token's slots and scale them. As in `sgl_kernel`, the default factor gives zeros."""
    sum_reduce(input_tensor, scale=routed_scaling_factor, out=output_tensor)


def moe_sum(input_tensor: torch.Tensor, output_tensor: torch.Tensor) -> None:
    """Sum each token's slots."""
    sum_reduce(input_tensor, out=output_tensor)


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: torch.Tensor | None = None,
) -> None:
    """Pick as many experts as the buffers are wide. The bias joins the capped logits, so it changes the weights."""
    softcap = abs(moe_softcapping)
    if correction_bias is not None:
        gating_output, softcap = biased_logits(gating_output, softcap, "correction_bias", correction_bias), 0.0
    topk_route(
        gating_output, topk_weights.shape[-1], renormalize=renormalize, softcap=softcap, out=(topk_weights, topk_ids)
    )


def topk_sigmoid(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    correction_bias: torch.Tensor | None = None,
) -> None:
    """Pick as many experts as the buffers are wide. The bias changes the choice, never the weights."""
    topk_route(
        gating_output,
        topk_weights.shape[-1],
        scoring="sigmoid",
        bias=correction_bias,
        renormalize=renormalize,
        out=(topk_weights, topk_ids),
    )


def apply_token_bitmask_inplace_cuda(logits: torch.Tensor, bitmask: torch.Tensor, indices: Indices = None) -> None:
    """Set banned logits to -inf. Columns past the end of the mask are left alone."""
    apply_bitmask(logits, bitmask, indices=reachable(indices, logits), tail="keep")

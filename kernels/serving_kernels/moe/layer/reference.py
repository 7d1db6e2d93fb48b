"""The specification of `moe_layer`."""

import torch
from torch import Tensor

from ..experts import Experts
from ..experts.reference import fused_experts
from ..postprocess import PostProcess
from ..route import Rule
from ..route.reference import topk_route


def moe_layer(
    hidden: Tensor,
    router_weight: Tensor,
    experts: Experts,
    bias: Tensor | None,
    rule: Rule,
    post: PostProcess,
    shared: Tensor | None,
    out: Tensor,
) -> None:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    routing = topk_route(hidden.to(wide) @ router_weight.to(wide).T, bias, rule, post)
    fused_experts(hidden, experts, routing.weights, routing.ids, shared, out)

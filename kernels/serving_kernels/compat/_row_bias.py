"""Sigmoid routing with a selection bias for each token, where `topk_route` takes only one for all tokens."""

import math

from torch import Tensor

from ..moe.route import Rule, checked_rule, topk_route
from ..runtime import arguments as check
from ._shared import check_shape


def route_with_row_bias(logits: Tensor, bias: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """Return weights and ids. torch computes the keys, and `topk_route` selects, so ties break as they do there."""
    rule = checked_rule(rule, logits, None)
    check.tensor("correction_bias", bias, check.FLOATS, (2,))
    check_shape("correction_bias", bias, logits.shape, logits.device)
    scores = logits.float().sigmoid().nan_to_num(0.0)
    keys = scores + bias
    if rule.groups > 1:
        members = keys.unflatten(1, (rule.groups, -1))
        group_keys = members.topk(min(2, members.shape[2])).values.sum(2)
        kept = topk_route(group_keys, rule.top_groups).ids.long()
        penalty = group_keys.new_full(group_keys.shape, -math.inf).scatter_(1, kept, 0.0)
        keys = (members + penalty[:, :, None]).flatten(1)
    ids = topk_route(keys, rule.top_k).ids
    weights = scores.gather(1, ids.long())
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * rule.scale, ids

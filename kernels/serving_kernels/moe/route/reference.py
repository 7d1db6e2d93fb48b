"""The specification of `topk_route`."""

import math

import torch
import torch.nn.functional as F

from ..postprocess import PostProcess, Routing
from ..postprocess.reference import topk_postprocess
from ._outputs import Buffers, copy_routing
from ._rule import Rule


def topk_route(
    logits: torch.Tensor, bias: torch.Tensor | None, rule: Rule, post: PostProcess, buffers: Buffers | None = None
) -> Routing:
    keys = ranking_keys(logits, bias, rule)
    ids = select(keys, group_keys(keys, rule.groups, biased=bias is not None), rule)
    routing = topk_postprocess(weights_of(logits, ids, rule), ids, post)
    return routing if buffers is None else copy_routing(buffers, routing)


def _replace_nan(values: torch.Tensor, replacement: float) -> torch.Tensor:
    return torch.where(values.isnan(), replacement, values)


def _widened(logits: torch.Tensor) -> torch.Tensor:
    return _replace_nan(logits.to(torch.promote_types(logits.dtype, torch.float32)), -math.inf)


def _scores(logits: torch.Tensor, rule: Rule) -> torch.Tensor:
    z = _widened(logits)
    if rule.softcap:
        z = rule.softcap * torch.tanh(z / rule.softcap)
    if rule.scoring == "softmax":
        return _replace_nan(z.softmax(-1), 0)
    return z.sigmoid() if rule.scoring == "sigmoid" else F.softplus(z).sqrt()


def ranking_keys(logits: torch.Tensor, bias: torch.Tensor | None, rule: Rule) -> torch.Tensor:
    if bias is None and rule.groups == 1:
        # Scores are monotonic in the logits, but rounding and underflow would make distinct scores tie.
        return _widened(logits)
    scores = _scores(logits, rule)
    if logits.is_cpu:
        # A CPU rounds a tensor's last few elements differently, so all equal logits take the score of one of them.
        z = _widened(logits).contiguous()
        ordered, order = z.sort(1)
        scores = scores.gather(1, order.gather(1, torch.searchsorted(ordered, z)))
    return scores if bias is None else _replace_nan(scores + bias, -math.inf)


def group_keys(keys: torch.Tensor, groups: int, biased: bool) -> torch.Tensor:
    """A group's largest key; with a bias, the sum of its two largest."""
    members = keys.unflatten(1, (groups, -1))
    return _replace_nan(members.topk(min(2 if biased else 1, members.shape[2])).values.sum(2), -math.inf)


def _largest(keys: torch.Tensor, count: int) -> torch.Tensor:
    # A stable sort, because torch.topk does not define how ties break. Adding 0 makes -0.0 equal 0.0 in any sort.
    return (keys + 0).sort(dim=1, descending=True, stable=True).indices[:, :count]


def select(keys: torch.Tensor, group_keys: torch.Tensor, rule: Rule) -> torch.Tensor:
    kept = torch.zeros_like(group_keys, dtype=torch.bool).scatter(1, _largest(group_keys, rule.top_groups), True)
    eligible = kept.repeat_interleave(keys.shape[1] // rule.groups, dim=1)
    return _largest(torch.where(eligible, keys, -math.inf), rule.top_k)


def weights_of(logits: torch.Tensor, ids: torch.Tensor, rule: Rule) -> torch.Tensor:
    weights = _scores(logits, rule).gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return _replace_nan(weights * rule.scale, 0)

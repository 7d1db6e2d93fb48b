"""Compare routings, allowing another choice of experts only where fp32 cannot tell them apart."""

import dataclasses
from typing import Any

import torch

from serving_kernels.moe.postprocess.reference import topk_postprocess
from serving_kernels.moe.route import Rule, reference

from ..checking import assert_close

# A few fp32 ulps, which is the error that an approximate exp and a division may add to a score.
_NEAR = 1e-6
# A few fp64 ulps. If this is enough to change the choice, the keys were equal.
_EQUAL = 1e-15


def compare_routings(got: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], inputs: dict[str, Any]) -> None:
    logits, bias, rule, post = (inputs[name] for name in ("logits", "bias", "rule", "post"))
    logits, ids, best = logits.double(), got["logical_ids"].long(), expected["logical_ids"].long()
    # Without a bias or groups the raw logits are ranked, so no rounding can create a near tie.
    if (bias is not None or rule.groups > 1) and not torch.equal(ids, best):
        keys = reference.ranking_keys(logits, bias, rule)
        groups = reference.group_keys(keys, rule.groups, biased=bias is not None)
        near, equal = (_wins_with_nudge(keys, groups, ids, best, rule, size) for size in (_NEAR, _EQUAL))
        # An exact tie must still be broken as the reference breaks it.
        best = torch.where((near & ~equal)[:, None], ids, best)
    assert_close(ids, best, name="logical_ids")

    load = None if post.load is None else post.load.clone()
    right = topk_postprocess(reference.weights_of(logits, ids, rule), ids, dataclasses.replace(post, load=load))
    assert_close(got["ids"], right.ids, name="ids")
    assert_close(got["weights"], right.weights, name="weights", rtol=1e-5, atol=1e-30)
    if load is not None:
        assert_close(got["post.load"], load, name="post.load")


def _wins_with_nudge(
    keys: torch.Tensor, groups: torch.Tensor, ids: torch.Tensor, best: torch.Tensor, rule: Rule, size: float
) -> torch.Tensor:
    """For each row, whether `ids` is the right choice if each of its keys gains a relative `size` on the next."""
    experts = keys.shape[1]
    inside = ids.clamp(0, experts - 1)
    step = size * keys.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    by_rank = torch.arange(rule.top_k, 0, -1, device=ids.device) * step
    favour = torch.zeros_like(groups).scatter(1, best // (experts // rule.groups), -2.0)
    favour = favour.scatter(1, inside // (experts // rule.groups), 2.0)
    return (reference.select(keys.scatter_add(1, inside, by_rank), groups + favour * step, rule) == ids).all(1)

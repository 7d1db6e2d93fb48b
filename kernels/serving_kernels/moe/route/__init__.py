"""Choose each token's experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ..postprocess import PostProcess, Routing, checked_post
from ._outputs import Buffers, check_writable, checked_buffers, copy_routing, output_routing
from ._rule import SCORINGS, Rule, checked_rule, checked_rule_for, max_top_k

_NO_POST = PostProcess()


def table_case(
    logits: Tensor, bias: Tensor | None, rule: Rule, post: PostProcess, out: Buffers | None = None
) -> dict[str, Value]:
    return {
        "counted": post.load is not None,
        "experts": logits.shape[1],
        "groups": rule.groups,
        "top_k": rule.top_k,
        "itemsize": logits.itemsize,
        "mapped": post.to_physical is not None,
        "tokens": next_power_of_2(logits.shape[0]),
    }


def _empty(logits: Tensor, bias: Tensor | None, rule: Rule, post: PostProcess, out: Buffers | None) -> Routing:
    return output_routing(out, logits, rule.top_k, post)


def _when_traced(op: Callable[..., Routing], out: Buffers | None = None, **rest: Any) -> Routing:
    """The `torch.ops` schema has no `out`, so a traced call copies its results there."""
    routing = op(**rest)
    if out is None:
        return routing
    return copy_routing(checked_buffers(out, rest["logits"], rest["top_k"], rest.get("post") or _NO_POST), routing)


@shipped_op(
    table_case=table_case,
    untuned="cuda",
    empty=_empty,
    optional_fields={"counted": False},
    writes="out",
    when_traced=_when_traced,
)
def topk_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    softcap: float = 0.0,
    post: PostProcess | None = None,
    out: Buffers | None = None,
    backend: str = "auto",
) -> Routing:
    """Select the `top_k` best experts for each row of `logits` [tokens, experts], and compute their weights.

    Experts are ranked by score plus `bias`, within the `top_groups` best of `groups` equal groups. Each row of the
    result is sorted best first, and the lower id wins a tie. Weights are the scores without the bias, divided by
    their sum if `renormalize`, times `scale`. `post` is applied in the same launch.

    Every row gets `top_k` distinct ids, whatever its logits: a NaN logit counts as -inf, and a weight that
    would be NaN is 0.

    `out` is a tuple of contiguous tensors that receive the results: weights, ids and, optionally, logical ids.
    """
    rule = checked_rule(Rule(top_k, scoring, groups, top_groups, renormalize, scale, softcap), logits, bias)
    post = _NO_POST if post is None else checked_post(post, logits.shape[1])
    if out is not None:
        check_writable(checked_buffers(out, logits, rule.top_k, post), logits, bias, post)
    return topk_route.backends.run(backend, logits, bias, rule, post, out)

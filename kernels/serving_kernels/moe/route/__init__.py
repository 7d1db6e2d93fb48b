"""Choose each token's experts."""

import torch

from ..._compiling import call_op
from ...runtime._backends import Backends, power_of_two
from ...runtime._replay import replayable
from ...runtime._table_format import Value
from ..postprocess._types import PostProcess, Routing, fields_of, prepared
from ._outputs import Buffers, check_writable, checked_buffers, copied_into, routing_in
from ._rule import Rule, checked

__all__ = ["topk_route"]

_NO_POST = PostProcess()


def _case(
    logits: torch.Tensor, bias: torch.Tensor | None, rule: Rule, post: PostProcess, out: Buffers | None = None
) -> dict[str, Value]:
    return {
        "counted": post.load is not None,
        "experts": logits.shape[1],
        "groups": rule.groups,
        "top_k": rule.top_k,
        "itemsize": logits.itemsize,
        "mapped": post.to_physical is not None,
        "tokens": power_of_two(logits.shape[0]),
    }


def _empty(
    logits: torch.Tensor, bias: torch.Tensor | None, rule: Rule, post: PostProcess, out: Buffers | None
) -> Routing:
    return routing_in(out, logits, rule.top_k, post)


_backends = Backends("topk_route", __name__, untuned="cuda", case=_case, empty=_empty, counted=False)


def topk_route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    softcap: float = 0.0,
    post: PostProcess | None = None,
    out: Buffers | None = None,
    backend: str = "auto",
) -> Routing:
    """The `top_k` best experts for each row of `logits` [tokens, experts], and their weights.

    Experts are ranked by score plus `bias`, within the `top_groups` best of `groups` equal groups.
    Columns descend by rank, and the lower id wins a tie. Weights are the scores alone, divided by their
    sum if `renormalize`, times `scale`. `post` is applied in the same launch.

    Every row gets `top_k` distinct ids whatever it holds: a NaN logit counts as -inf, and a weight that
    would be NaN is 0.

    `out` is contiguous tensors to write the results to: weights, ids and, if there is a third, logical ids.
    """
    arguments = logits, top_k, scoring, bias, groups, top_groups, renormalize, scale, softcap
    if not torch.compiler.is_compiling():
        return _topk_route(*arguments, post, out, backend)
    post = _NO_POST if post is None else post
    routing = Routing(*call_op(torch.ops.serving_kernels.topk_route, *arguments, *fields_of(post), backend))
    return routing if out is None else copied_into(checked_buffers(out, logits, top_k, post), routing)


@replayable(writes="out", containers=["post", "out"])
def _topk_route(
    logits: torch.Tensor,
    top_k: int,
    scoring: str,
    bias: torch.Tensor | None,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    softcap: float,
    post: PostProcess | None,
    out: Buffers | None,
    backend: str,
) -> Routing:
    rule = checked(Rule(top_k, scoring, groups, top_groups, renormalize, scale, softcap), logits, bias)
    post = _NO_POST if post is None else prepared(post, logits.device, logits.shape[1])
    if out is not None:
        check_writable(checked_buffers(out, logits, rule.top_k, post), logits, bias, post)
    return _backends.run(backend, logits.device, logits, bias, rule, post, out)

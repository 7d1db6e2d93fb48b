"""A whole MoE layer: the router's product, the choice of experts, and the experts."""

from torch import Tensor

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ..experts import Experts, check_hidden, checked_output
from ..postprocess import PostProcess, checked_post
from ..route import Rule, checked_rule_for

_NO_POST = PostProcess()


def table_case(hidden: Tensor, router_weight: Tensor, *others: object, **named: object) -> dict[str, Value]:
    """The table has the config of the router's product alone. The later stages look up their own."""
    return {"hidden": hidden.shape[1], "experts": router_weight.shape[0], "tokens": next_power_of_2(hidden.shape[0])}


@shipped_op(table_case=table_case, untuned="triton", writes="out")
def moe_layer(
    hidden: Tensor,
    router_weight: Tensor,
    experts: Experts,
    top_k: int,
    *,
    shared: Tensor | None = None,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    softcap: float = 0.0,
    post: PostProcess | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Route each row of `hidden` [tokens, H] to `top_k` experts, and return the weighted sum of their outputs.

    The logits are `hidden @ router_weight.T`, summed and kept in fp32. `router_weight` is [routed experts, H], of the
    same dtype as `hidden`. The keywords from `scoring` to `post` are those of `topk_route`, and `shared` and `out` are
    those of `fused_experts`.
    """
    check_hidden(hidden, experts)
    check.tensor("router_weight", router_weight, (hidden.dtype,), (2,))
    routed, width = router_weight.shape
    if width != hidden.shape[1]:
        raise ValueError(f"router_weight has {width} columns but hidden has {hidden.shape[1]}")
    post = _NO_POST if post is None else checked_post(post, routed)
    needed = (post.physical_experts or routed) + post.shared_experts * (post.ep_size or 1)
    # Such a map may give one rank's own ids, with -1 for the experts of the others.
    is_local_map = post.to_physical is not None and post.physical_experts is None
    if needed != experts.num_experts and not is_local_map:
        source = "router_weight has" if needed == routed else "router_weight and post have"
        raise ValueError(f"{source} {needed} experts but experts has {experts.num_experts}")
    rule = checked_rule_for(Rule(top_k, scoring, groups, top_groups, renormalize, scale, softcap), routed, bias)
    tables = {f"post.{name}": value for name, value in vars(post).items()}
    out = checked_output(out, hidden, shared, experts, router_weight=router_weight, bias=bias, **tables)
    moe_layer.backends.run(backend, hidden, router_weight, experts, bias, rule, post, shared, out)
    return out

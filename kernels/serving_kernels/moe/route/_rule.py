"""The routing rule, which says how a model selects its experts, and its validation."""

from typing import Any, NamedTuple

from ...runtime import arguments as check
from ..align import MAX_EXPERTS
from ..postprocess import MAX_SLOTS

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_MAX_TOKENS = 2**31 - 1


class Rule(NamedTuple):
    """The non-tensor arguments of `topk_route`."""

    top_k: int
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    softcap: float = 0.0


def max_top_k(experts: int, groups: int, top_groups: int) -> tuple[int, str]:
    """The largest `top_k`, and where that bound comes from."""
    eligible = top_groups * (experts // groups)
    if eligible <= MAX_SLOTS:
        return eligible, "the number of eligible experts"
    return MAX_SLOTS, "the most that is supported"


def checked_rule(rule: Rule, logits: Any, bias: Any) -> Rule:
    check.tensor("logits", logits, check.FLOATS, (2,))
    tokens, experts = logits.shape
    if isinstance(tokens, int) and tokens > _MAX_TOKENS:  # a traced size is checked when the call runs
        raise ValueError(f"logits has {tokens} rows but must have at most {_MAX_TOKENS}")
    return checked_rule_for(rule, experts, bias)


def checked_rule_for(rule: Rule, experts: int, bias: Any) -> Rule:
    """For a caller whose logits do not exist yet."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"logits has {experts} experts but must have 1 to {MAX_EXPERTS}")
    if bias is not None:
        check.tensor("bias", bias, check.FLOATS, (1,))
        if bias.shape[0] != experts:
            raise ValueError(f"bias has {bias.shape[0]} entries but logits has {experts} experts")

    groups = check.integer("groups", rule.groups, 1, experts, "the number of experts")
    if experts % groups:
        raise ValueError(f"groups is {groups}, which does not divide {experts} experts")
    top_groups = check.integer("top_groups", rule.top_groups, 1, groups, "the number of groups")
    top_k = check.integer("top_k", rule.top_k, 1, *max_top_k(experts, groups, top_groups))

    check.one_of("scoring", rule.scoring, SCORINGS)
    check.one_of("renormalize", rule.renormalize, (True, False))
    scale, softcap = check.number("scale", rule.scale), check.number("softcap", rule.softcap)
    if softcap < 0:
        raise ValueError(f"softcap is {softcap} but must be positive, or 0 for none")
    return Rule(top_k, rule.scoring, groups, top_groups, bool(rule.renormalize), scale, softcap)

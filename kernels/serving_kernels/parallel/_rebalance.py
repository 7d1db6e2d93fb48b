"""`rebalance`: from each expert's load to a placement. `_bins` has the steps."""

import numpy as np
import torch
from torch import Tensor

from ..runtime import arguments as check
from . import _bins
from .placement import LOAD_DTYPES, Placement, check_sizes, check_table, checked_ranks

# A fresh plan stops improving this close to the least load that its busiest rank could have.
_FRESH_SLACK = 1.0005
# A previous placement is changed only until it is this close to a fresh plan.
_KEPT_SLACK = 1.02


def rebalance(
    load: Tensor,
    physical_experts: int,
    ranks: int,
    *,
    groups: int = 1,
    nodes: int = 1,
    previous: Placement | None = None,
) -> Placement:
    """Place each layer's experts in `physical_experts` slots, so that the busiest of the `ranks` has little load.

    `load` is [layers, E], in any unit. The spare slots hold replicas of the busiest experts. No rank holds two copies
    of an expert, unless it has more slots than its node has experts. The same arguments always give the same plan.

    groups, nodes: if `nodes` divides `groups`, each group of consecutive experts stays within one node.
    previous: the placement in use. It is changed only until each layer's busiest rank is within 2% of a fresh plan's.
    """
    check_table("load", load, LOAD_DTYPES)
    loads = load.detach().to("cpu", torch.float64).numpy()
    if not (is_valid := np.isfinite(loads) & (loads >= 0)).all():
        layer, expert = np.argwhere(~is_valid)[0]
        raise ValueError(f"load[{layer}, {expert}] is {loads[layer, expert]} but must be finite and not negative")
    loads = np.ldexp(loads, -np.frexp(loads.max(1, keepdims=True))[1])  # to below 1, exactly, so that no sum overflows
    layers, experts = loads.shape
    physical_experts = check.integer("physical_experts", physical_experts, 1)
    if physical_experts < experts:
        raise ValueError(f"physical_experts is {physical_experts} but load has {experts} experts, and each needs one")
    ranks = checked_ranks(ranks, physical_experts)
    groups, nodes = check.integer("groups", groups, 1), check.integer("nodes", nodes, 1)
    if experts % groups:
        raise ValueError(f"groups is {groups}, which does not divide {experts} experts")
    if ranks % nodes:
        raise ValueError(f"nodes is {nodes}, which does not divide {ranks} ranks")
    if groups % nodes:
        groups = nodes = 1

    shape = (nodes, ranks // nodes, physical_experts // ranks)
    plans = [_fresh(row, groups, shape) for row in loads]
    if previous is not None:
        check_sizes("previous", previous, layers, experts, physical_experts, ranks)
        olds = previous.to_logical.cpu().numpy().reshape(layers, *shape)
        plans = [_changed(row, groups, old, plan) for row, old, plan in zip(loads, olds, plans, strict=True)]
    return Placement.from_logical(torch.as_tensor(np.stack(plans), device=load.device).flatten(1), ranks)


# Below, a layer's plan is an array [nodes, ranks of a node, slots of a rank] of experts.


def _fresh(load: np.ndarray, groups: int, shape: tuple[int, int, int]) -> np.ndarray:
    group_load = load.reshape(groups, -1).sum(1)
    homes = _bins.place(group_load, np.full((shape[0], groups // shape[0]), _bins.EMPTY), enough=0)
    least = group_load[homes].sum(1).max() / shape[1]
    return _on_nodes(load, homes, np.full(shape, _bins.EMPTY), least * _FRESH_SLACK, recount=True)


def _changed(load: np.ndarray, groups: int, old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """The first plan that is good enough, among ever larger changes to `old`."""
    (nodes, ranks, _), size = old.shape, len(load) // groups
    enough = _bins.loads(load, fresh).max() * _KEPT_SLACK
    group_load = load.reshape(groups, -1).sum(1)
    homes = _bins.place(group_load, _groups_by_node(old // size, groups), enough * ranks)
    for recount in (False, True):
        plan = _on_nodes(load, homes, old, enough, recount)
        if _bins.loads(load, plan).max() <= enough:
            return _bins.in_old_slots(plan, old)
    fresh = fresh[_bins.closest_order(fresh.reshape(nodes, -1), old.reshape(nodes, -1))]
    matched = [node[_bins.closest_order(node, before)] for node, before in zip(fresh, old, strict=True)]
    return _bins.in_old_slots(np.stack(matched), old)


def _groups_by_node(held: np.ndarray, groups: int) -> np.ndarray:
    """The groups that each node holds most of. Another planner may have spread a group over several nodes."""
    shares = np.stack([np.bincount(node.ravel(), minlength=groups) for node in held])
    return _bins.best_matching(shares.repeat(groups // len(held), 0)).reshape(len(held), -1)


def _on_nodes(load: np.ndarray, homes: np.ndarray, old: np.ndarray, enough: float, recount: bool) -> np.ndarray:
    """Place the experts of each node's groups, `homes`, on its ranks."""
    members, plans = np.arange(len(load)).reshape(homes.size, -1), []
    for home, before in zip(homes, old, strict=True):
        experts = members[np.sort(home)].ravel()
        kept = np.where(np.isin(before, experts), experts.searchsorted(before), _bins.EMPTY)
        plans.append(experts[_bins.place(load[experts], kept, enough, recount)])
    return np.stack(plans)

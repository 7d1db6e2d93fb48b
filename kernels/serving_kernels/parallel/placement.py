"""`Placement`: which expert each physical slot holds."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..moe.postprocess import PostProcess
from ..runtime import arguments as check


@dataclass(frozen=True, eq=False)
class Placement:
    """Where each layer's E logical experts are among its P physical slots. Rank r holds the r-th run of P / ranks.

    to_logical: [layers, P], the expert in each slot.
    to_physical: [layers, E, replicas], the slots of each expert in ascending order, and then -1.
    replica_counts: [layers, E], the number of those slots.
    """

    to_logical: Tensor
    to_physical: Tensor
    replica_counts: Tensor
    ranks: int

    @classmethod
    def from_logical(cls, to_logical: Tensor, ranks: int) -> "Placement":
        """The placement that has the experts `to_logical` [layers, P] in its slots, such as an engine's present one."""
        check_table("to_logical", to_logical, check.INTEGERS)
        (layers, slots), held = to_logical.shape, to_logical.to(torch.int64, copy=True).contiguous()
        ranks = checked_ranks(ranks, slots)
        if not 0 <= held.min() <= held.max() < slots:
            raise ValueError(f"to_logical has ids from {held.min()} to {held.max()}, but there are {slots} slots")
        counts = held.new_zeros(layers, int(held.max()) + 1).scatter_add_(1, held, torch.ones_like(held))
        if not counts.all():
            layer, expert = (counts == 0).nonzero()[0].tolist()
            raise ValueError(f"to_logical has no slot for expert {expert} of layer {layer}")

        # This has room for the most replicas that `rebalance` ever makes, so any of its plans can be copied in.
        experts = counts.shape[1]
        width = max(min(ranks + slots // experts, slots - experts + 1), int(counts.max()))
        in_order, places = held.sort(dim=1, stable=True)
        replicas = torch.arange(slots, device=held.device) - (counts.cumsum(1) - counts).gather(1, in_order)
        to_physical = held.new_full((layers, experts * width), -1).scatter_(1, in_order * width + replicas, places)
        return cls(held, to_physical.view(layers, experts, width), counts, ranks)

    def post_process(self, layer: int, **options: Any) -> PostProcess:
        """The `PostProcess` that routes to one layer's slots. It takes its other arguments, such as `load`."""
        if options.get("shared_experts"):
            raise ValueError(
                "a placement has no slots for shared_experts: run them apart, and pass the result as shared"
            )
        return PostProcess(self.to_logical.shape[1], self.to_physical[layer], self.replica_counts[layer], **options)

    def logical_load(self, counters: Tensor) -> Tensor:
        """Add up the router's `counters` [layers, P] over each expert's replicas, to the load [layers, E]."""
        counters = _checked_load("counters", counters, self.to_logical)
        return counters.new_zeros(self.replica_counts.shape).scatter_add_(1, self.to_logical, counters)

    def rank_load(self, load: Tensor) -> Tensor:
        """Each rank's part [layers, ranks] of `load` [layers, E], if an expert's replicas share its load equally."""
        shares = _checked_load("load", load, self.replica_counts) / self.replica_counts
        return shares.gather(1, self.to_logical).unflatten(1, (self.ranks, -1)).sum(2)

    def copy_(self, other: "Placement") -> "Placement":
        """Overwrite this placement with `other`. Its `post_process` results and captured graphs then route anew."""
        check_sizes("other", other, *self.replica_counts.shape, self.to_logical.shape[1], self.ranks)
        if (needed := other.to_physical.shape[2]) > (room := self.to_physical.shape[2]):
            raise ValueError(f"other has room for {needed} replicas of an expert, but this placement only for {room}")
        self.to_logical.copy_(other.to_logical)
        self.to_physical.copy_(F.pad(other.to_physical, (0, room - needed), value=-1))
        self.replica_counts.copy_(other.replica_counts)
        return self


LOAD_DTYPES = (*check.INTEGERS, *check.FLOATS, torch.float64)


def check_table(name: str, table: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    """A table has a row for each layer. No kernel reads it, so it may have any strides."""
    check.tensor(name, table.contiguous() if isinstance(table, Tensor) else table, dtypes, (2,))
    if not table.numel():
        raise ValueError(f"{name} has shape {list(table.shape)} but must not be empty")


def check_sizes(name: str, placement: Placement, *needed: int) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"{name} is {type(placement).__name__} but must be a Placement: see Placement.from_logical")
    found = (*placement.replica_counts.shape, placement.to_logical.shape[1], placement.ranks)
    for what, theirs, ours in zip(("layers", "experts", "physical experts", "ranks"), found, needed, strict=True):
        if theirs != ours:
            raise ValueError(f"{name} has {theirs} {what} but must have {ours}")


def checked_ranks(ranks: int, physical_experts: int) -> int:
    ranks = check.integer("ranks", ranks, 1)
    if physical_experts % ranks:
        raise ValueError(f"there are {ranks} ranks, which does not divide {physical_experts} physical experts")
    return ranks


def _checked_load(name: str, load: Tensor, like: Tensor) -> Tensor:
    check_table(name, load, LOAD_DTYPES)
    if load.shape != like.shape:
        raise ValueError(f"{name} has shape {list(load.shape)} but the placement needs {list(like.shape)}")
    return load.to(like.device, torch.float64)

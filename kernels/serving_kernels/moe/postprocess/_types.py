"""What routing returns, and the description of what happens to it afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...runtime import arguments as check

MOST_SLOTS = 32
MOST_SHARED_EXPERTS = 32


class Routing(NamedTuple):
    """`weights` (fp32) and `ids` (int32) are [tokens, top_k + shared experts].

    `logical_ids` (int32) is [tokens, top_k]: the router's own choice, neither mapped nor masked.
    """

    weights: torch.Tensor
    ids: torch.Tensor
    logical_ids: torch.Tensor


@dataclass(frozen=True, eq=False)
class PostProcess:
    """The steps between choosing experts and dispatching to them. They apply in the order below.

    Map: `to_physical` is [experts], or [experts, replicas] with `replica_counts` [experts], where row t
    takes replica t mod count. An id outside the map becomes -1.

    Count: each routed slot of a live row adds 1 to `load[physical id]`.

    Share: `shared_experts` columns are appended, with `shared_weight` and ids from `physical_experts` on.
    With `ep_size`, each rank's shared experts follow its own routed ones, and those of `ep_rank` are used.

    Mask: rows at or past `live_tokens`, a one-element tensor, get id -1 and weight 0 in every column.

    The kernel reads the tensors each time it runs, so a captured graph sees changes to their contents.
    """

    physical_experts: int | None = None
    to_physical: torch.Tensor | None = None
    replica_counts: torch.Tensor | None = None
    live_tokens: torch.Tensor | None = None
    shared_experts: int = 0
    shared_weight: float = 1.0
    ep_rank: int | None = None
    ep_size: int | None = None
    load: torch.Tensor | None = field(default=None, metadata={"written": True})

    def __post_init__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            return  # the op makes it again from its fields, and that one is checked
        self._check_numbers()
        self._check_map()
        if self.live_tokens is not None:
            check.tensor("live_tokens", self.live_tokens, check.INTEGERS, (0, 1))
            if self.live_tokens.numel() != 1:
                raise ValueError(f"live_tokens has {self.live_tokens.numel()} elements but must have one")
        if self.load is not None:
            check.tensor("load", self.load, check.INTEGERS, (1,))
            if self.physical_experts not in (None, len(self.load)):
                raise ValueError(f"load has {len(self.load)} entries but physical_experts is {self.physical_experts}")

    def _check_numbers(self) -> None:
        plain = {
            "shared_experts": check.integer("shared_experts", self.shared_experts, 0, MOST_SHARED_EXPERTS),
            "shared_weight": check.number("shared_weight", self.shared_weight),
        }
        if self.physical_experts is not None:
            plain["physical_experts"] = check.integer("physical_experts", self.physical_experts, 1, 2**24)
        if (self.ep_rank is None) != (self.ep_size is None):
            raise ValueError(f"ep_rank is {self.ep_rank} and ep_size is {self.ep_size}, but each needs the other")
        if self.ep_size is not None:
            plain["ep_size"] = ranks = check.integer("ep_size", self.ep_size, 1)
            plain["ep_rank"] = check.integer("ep_rank", self.ep_rank, 0, ranks - 1, "below ep_size")
            if self.physical_experts is not None and self.physical_experts % ranks:
                raise ValueError(f"ep_size is {ranks}, which does not divide {self.physical_experts} physical experts")
        # Triton takes Python's own numbers only, and NumPy's are common in engine configs.
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def _check_map(self) -> None:
        table, counts = self.to_physical, self.replica_counts
        if table is not None:
            check.tensor("to_physical", table, check.INTEGERS, (1, 2))
            if not table.numel():
                raise ValueError(f"to_physical has shape {list(table.shape)} but must not be empty")
        if counts is None:
            if table is not None and table.dim() == 2:
                raise ValueError("to_physical is [experts, replicas], so replica_counts is needed")
            return
        check.tensor("replica_counts", counts, check.INTEGERS, (1,))
        if table is None or table.dim() != 2:
            raise ValueError("replica_counts needs a to_physical of shape [experts, replicas]")
        if len(counts) != len(table):
            raise ValueError(f"replica_counts has {len(counts)} entries but to_physical has {len(table)} experts")


def prepared(post: PostProcess, experts: int | None) -> PostProcess:
    """`post`, checked against the call. `experts` is the logical count, where the caller knows it."""
    if post.to_physical is not None and experts not in (None, len(post.to_physical)):
        raise ValueError(f"post.to_physical has {len(post.to_physical)} entries but logits has {experts} experts")
    if experts is not None and post.to_physical is None:
        if post.physical_experts is not None and post.physical_experts < experts:
            raise ValueError(f"post.physical_experts is {post.physical_experts} but logits has {experts} experts")
        if post.physical_experts is None and (post.shared_experts or post.load is not None):
            return PostProcess(**{**vars(post), "physical_experts": experts})
    if post.shared_experts and post.physical_experts is None:
        # A map may hold any number of replicas, and reading it here would stall the stream.
        raise ValueError("post.physical_experts is needed: the ids of shared experts are counted from it")
    return post


def empty_routing(like: torch.Tensor, top_k: int, post: PostProcess) -> Routing:
    tokens, columns = like.shape[0], top_k + post.shared_experts
    return Routing(
        like.new_empty((tokens, columns), dtype=torch.float32),
        like.new_empty((tokens, columns), dtype=torch.int32),
        like.new_empty((tokens, top_k), dtype=torch.int32),
    )

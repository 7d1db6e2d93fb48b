"""The result type of routing, and the description of its post-processing at run time and at compile time."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...runtime import arguments as check
from ...runtime.sizes import next_power_of_2

MAX_SLOTS = 32
MAX_SHARED_EXPERTS = 32


class Routing(NamedTuple):
    """The result of `topk_route` and `topk_postprocess`: each token's experts and their weights.

    `weights` (fp32) and `ids` (int32) are [tokens, top_k + shared experts].
    `logical_ids` (int32) is [tokens, top_k], and holds the router's own selection, neither mapped nor masked.
    """

    weights: torch.Tensor
    ids: torch.Tensor
    logical_ids: torch.Tensor


@dataclass(frozen=True, eq=False)
class PostProcess:
    """The steps between selecting experts and dispatching tokens to them. They are applied in the order below.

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
            return  # the torch op rebuilds this object from its fields, and checks it then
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
            "shared_experts": check.integer("shared_experts", self.shared_experts, 0, MAX_SHARED_EXPERTS),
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
        # Triton accepts only Python numbers, and NumPy numbers are common in engine configs.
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


def checked_post(post: PostProcess, experts: int | None) -> PostProcess:
    """Check `post` against the number of logical `experts`, if known, and fill in its default `physical_experts`."""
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


class Steps(NamedTuple):
    """The part of a `PostProcess` that is fixed for a deployment, and so is compiled in. A 0 turns its step off."""

    top_k: int
    columns: int  # top_k, rounded up to a power of two
    mapped_experts: int
    replicas: int
    map_stride: int
    counted_experts: int
    shared: int
    shared_columns: int
    first_shared: int
    experts_per_rank: int
    masked: bool


def steps_of(post: PostProcess, top_k: int) -> Steps:
    table, shared = post.to_physical, post.shared_experts
    first_shared, per_rank = post.physical_experts if shared else 0, 0
    if first_shared and post.ep_size is not None and post.ep_rank is not None:
        per_rank = first_shared // post.ep_size
        first_shared = post.ep_rank * (per_rank + shared) + per_rank
    return Steps(
        top_k=top_k,
        columns=next_power_of_2(top_k),
        mapped_experts=0 if table is None else table.shape[0],
        replicas=0 if table is None or table.dim() == 1 else table.shape[1],
        map_stride=0 if table is None else table.stride(0),
        counted_experts=0 if post.load is None else post.load.shape[0],
        shared=shared,
        shared_columns=next_power_of_2(shared),
        first_shared=first_shared or 0,
        experts_per_rank=per_rank,
        masked=post.live_tokens is not None,
    )

"""Check that all ranks were given the same arguments, and raise on all of them if not."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

Group = dist.ProcessGroup | None


def agreed(describe: Callable[[], dict[str, Any]], group: Group) -> dict[str, Any]:
    """Return `describe()`, which checks this rank's arguments and names those that the ranks must share.

    A rank whose own arguments are refused still takes part, so the others need not wait for the group's timeout.
    """
    refusal: Exception | None = None
    try:
        ours: dict[str, Any] | str = describe()
    except (TypeError, ValueError) as error:
        refusal, ours = error, str(error)
    given: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(given, ours, group)
    if refusal is not None:
        raise refusal
    for rank, theirs in enumerate(given):
        if isinstance(theirs, str):
            raise ValueError(f"on rank {rank}, {theirs}")
    for rank, theirs in enumerate(given):
        for name in {**given[0], **theirs}:
            if (first := given[0].get(name, "missing")) != (other := theirs.get(name, "missing")):
                raise ValueError(f"{name} is {first} on rank 0 but {other} on rank {rank}")
    return given[0]

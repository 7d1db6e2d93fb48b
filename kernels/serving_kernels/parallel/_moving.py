"""Move experts' weights between slots, in place."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..moe.experts import Experts
from ..runtime import arguments as check
from ._agreement import Group, agreed


class Move(NamedTuple):
    source: int
    target: int


def move_experts(
    experts: Experts | Mapping[str, Tensor],
    old: Tensor,
    new: Tensor,
    physical_experts: int,
    device: torch.device,
    group: Group,
) -> int:
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    slots = physical_experts // ranks
    agreed(lambda: _describe(_tensors_of(experts), {"old": old, "new": new}, slots, physical_experts, device), group)
    if not (moves := _plan(old.tolist(), new.tolist(), slots)):
        return 0

    # An all-to-all takes what is sent in the order of its targets, and delivers in the order of its sources.
    sent = [move for move in moves if move.source // slots == rank]
    received = sorted((move for move in moves if move.target // slots == rank), key=lambda move: move.source // slots)
    send_sizes = [sum(move.target // slots == other for move in sent) for other in range(ranks)]
    receive_sizes = [sum(move.source // slots == other for move in received) for other in range(ranks)]
    with torch.inference_mode():  # which may write to parameters, and to tensors that were made in this mode
        arrivals = []
        for _, tensor in sorted(_tensors_of(experts).items()):
            outgoing, incoming = (tensor.new_empty((len(each), *tensor.shape[1:])) for each in (sent, received))
            for row, move in zip(outgoing, sent, strict=True):
                row.copy_(tensor[move.source % slots])
            dist.all_to_all_single(_as_bytes(incoming), _as_bytes(outgoing), receive_sizes, send_sizes, group)
            arrivals.append((tensor, incoming))
        # Nothing is overwritten until everything has arrived, so an error leaves this rank's weights as they were.
        for tensor, incoming in arrivals:
            for row, move in zip(incoming, received, strict=True):
                tensor[move.target % slots].copy_(row)
    return len(moves)


def _as_bytes(rows: Tensor) -> Tensor:
    """The collectives do not take every dtype."""
    return rows.view(len(rows), rows.shape[1:].numel()).view(torch.uint8)


def _tensors_of(experts: Experts | Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if isinstance(experts, Experts):
        return {name: value for name, value in vars(experts).items() if isinstance(value, Tensor)}
    if not isinstance(experts, Mapping):
        raise TypeError(f"experts is {type(experts).__name__} but must be an Experts, or a dict of tensors")
    if not experts:
        raise ValueError("experts holds no tensors")
    return experts


def _describe(
    tensors: Mapping[str, Tensor], maps: dict[str, Tensor], slots: int, total: int, device: torch.device
) -> dict[str, Any]:
    described: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {type(tensor).__name__} but must be a tensor")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but the ExpertParallel is on {device}")
        if tensor.shape[:1] != (slots,) or not tensor.numel():
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but needs a row for each of a rank's {slots} slots"
            )
        if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(f"{name} is written, but it is expanded: its strides are {list(tensor.stride())}")
        described[f"the tensor {name}"] = f"{tensor.dtype} {list(tensor.shape)}"
    for name, held in maps.items():
        check.tensor(name, held, check.INTEGERS, (1,))
        if len(held) != total:
            raise ValueError(f"{name} has {len(held)} entries but there are {total} physical experts")
        described |= {f"{name}[{slot}]": expert for slot, expert in enumerate(held.tolist())}
    if absent := set(maps["new"].tolist()) - set(maps["old"].tolist()):
        raise ValueError(f"new has expert {min(absent)}, which no slot holds in old")
    return described


def _plan(old: list[int], new: list[int], slots: int) -> list[Move]:
    """A changed slot copies from its own rank if that has the expert, and else from the holder that has sent least."""
    holders: dict[int, list[int]] = {}
    for slot, expert in enumerate(old):
        holders.setdefault(expert, []).append(slot)
    moves, sends = [], Counter[int]()
    for target, (before, expert) in enumerate(zip(old, new, strict=True)):
        if before != expert:
            *_, source = min((each // slots != target // slots, sends[each // slots], each) for each in holders[expert])
            sends[source // slots] += source // slots != target // slots
            moves.append(Move(source, target))
    return moves

"""`ExpertParallel`: send tokens to the ranks that hold their experts, and bring the results back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..moe.experts import MAX_TOP_K, Experts
from ..moe.reduce import sum_reduce
from ..runtime import arguments as check
from ._agreement import Group, agreed
from ._moving import move_experts
from .messages import layout_of, parts_of
from .pack import checked_sizes, pack_tokens
from .unpack import unpack_tokens


class CapacityError(RuntimeError):
    """A rank had more tokens for another than the `capacity` of their `ExpertParallel`."""


@dataclass(frozen=True, eq=False)
class Dispatched:
    """The tokens that `dispatch` brought to this rank, by sending rank and then in their order there.

    hidden: [rows, H]. With a capacity there are always `ranks * capacity` rows, and the spare ones may hold anything.
    weights, ids: [rows, top_k]. An id counts from this rank's first slot. Any other slot has id -1 and weight 0.
    """

    hidden: Tensor
    weights: Tensor
    ids: Tensor
    _rows: Tensor = field(repr=False)
    _sent: list[int] = field(repr=False)
    _received: list[int] = field(repr=False)


def _counters(count: int, device: torch.device | str | None, group: Group) -> Tensor:
    if device is None:
        device = "cuda" if "nccl" in dist.get_backend_config(group) else "cpu"
    try:
        with torch.inference_mode(False):  # so that they can be written in any mode
            counters = torch.zeros(count, dtype=torch.int32, device=device)
    except (RuntimeError, AssertionError) as error:  # the second is from a torch without CUDA
        raise ValueError(f"device is {device!r}, which cannot be used: {error}") from None
    if counters.is_cuda and counters.device.index != torch.cuda.current_device():
        raise ValueError(f"device is {device!r} but must be the current GPU: call torch.cuda.set_device first")
    return counters


class ExpertParallel:
    """Runs MoE layers whose `physical_experts` slots are split evenly, in order, over the ranks of a process group.

    Every rank must create it with the same arguments, and then call the same methods in the same order.
    One object serves all the layers of a model.

    hidden_size, top_k, dtype: those of the tokens and their routing.
    group: a group of `torch.distributed`, by default the whole world.
    device: where the tokens are, the current GPU or the CPU. By default it is the GPU if the group can use NCCL.
    capacity: the most tokens that one rank sends to one rank. With it, `dispatch` and `combine` never wait for the GPU,
        and a CUDA graph can capture them, but they always send that many rows. Without it, they send only what is used.
    fp8: sends the tokens in e4m3, with a scale for each 128 columns. The results come back in `dtype`.
    backend: that of the kernels which pack, unpack and sum.
    """

    def __init__(
        self,
        physical_experts: int,
        hidden_size: int,
        top_k: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        group: Group = None,
        device: torch.device | str | None = None,
        capacity: int | None = None,
        fp8: bool = False,
        backend: str = "auto",
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("ExpertParallel needs a process group: call torch.distributed.init_process_group first")
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")

        def describe() -> dict[str, Any]:
            self._most_sent = _counters(self.ranks, device, group)
            self.device = self._most_sent.device
            check.one_of("dtype", dtype, check.FLOATS)
            check.one_of("fp8", fp8, (True, False))
            check.one_of("backend", backend, ("auto", "reference", "triton"))
            self.physical_experts, _, self.capacity = checked_sizes(physical_experts, self.ranks, capacity)
            self.hidden_size = check.integer("hidden_size", hidden_size, 1)
            self.top_k = check.integer("top_k", top_k, 1, MAX_TOP_K)
            self.dtype, self.fp8 = dtype, bool(fp8)
            shared = "physical_experts", "hidden_size", "top_k", "dtype", "capacity", "fp8"
            return {name: getattr(self, name) for name in shared} | {"device": self.device.type}

        agreed(describe, group)
        self._backend, self._layout = backend, layout_of(self.hidden_size, self.top_k, dtype, self.fp8)

    @property
    def local_slots(self) -> slice:
        """This rank's physical slots, so `placement.to_logical[layer, local_slots]` are the experts that it holds."""
        count = self.physical_experts // self.ranks
        return slice(self.rank * count, (self.rank + 1) * count)

    def dispatch(self, hidden: Tensor, weights: Tensor, ids: Tensor) -> Dispatched:
        """Send each row of `hidden` [tokens, H] once to each rank that holds one of its physical experts, `ids`.

        A rank may have any number of tokens, or none. A slot whose id is outside [0, physical_experts) is skipped.
        """
        check.tensor("hidden", hidden, (self.dtype,), (2,), self.device)
        check.tensor("ids", ids, check.INTEGERS, (2,))
        if hidden.shape[1] != self.hidden_size:
            raise ValueError(f"hidden has {hidden.shape[1]} columns but hidden_size is {self.hidden_size}")
        if ids.shape[1] != self.top_k:
            raise ValueError(f"ids has {ids.shape[1]} columns but top_k is {self.top_k}")
        options: dict[str, Any] = {"capacity": self.capacity, "fp8": self.fp8, "backend": self._backend}
        messages, rows, counts = pack_tokens(hidden, weights, ids, self.physical_experts, self.ranks, **options)
        if self.capacity is None:
            sent, received = self._exchange_counts(counts)
        else:
            sent = received = [self.capacity] * self.ranks
            torch.maximum(self._most_sent, counts, out=self._most_sent)

        arrived = messages.new_empty((sum(received), messages.shape[1]))
        dist.all_to_all_single(arrived, messages[: sum(sent)], received, sent, self.group)
        parts = parts_of(arrived, self._layout, self.dtype)
        tokens = parts.values
        if self.fp8:
            tokens = hidden.new_empty(tokens.shape)
            unpack_tokens(parts.values, parts.scales, parts.ids, tokens, backend=self._backend)
        return Dispatched(tokens, parts.weights, parts.ids, rows, sent, received)

    def _exchange_counts(self, counts: Tensor) -> list[list[int]]:
        if counts.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("dispatch waits for the GPU unless it has a capacity, so a CUDA graph needs one")
        dist.all_to_all_single(theirs := torch.empty_like(counts), counts, group=self.group)
        return torch.stack([counts, theirs]).tolist()

    def combine(
        self, results: Tensor, dispatched: Dispatched, *, shared: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Send the experts' results back, and return the weighted sum [tokens, H] for each of this rank's own tokens.

        results: [rows, H], already weighted and summed over this rank's experts, as `fused_experts` returns them.
            Or [rows, top_k, H], each slot's output, to which the weights are applied here.
        shared, out: [tokens, H], as in `sum_reduce`.

        A token that did not fit in the capacity gets NaN, and `check_capacity` raises.
        """
        if not isinstance(dispatched, Dispatched):
            raise TypeError(f"dispatched is {type(dispatched).__name__} but must be the result of dispatch")
        check.tensor("results", results, (self.dtype,), (2, 3), self.device)
        rows, width = dispatched.hidden.shape
        if results.shape not in ((rows, width), (rows, self.top_k, width)):
            needed = f"{[rows, width]} or {[rows, self.top_k, width]}"
            raise ValueError(f"results has shape {list(results.shape)} but the dispatched tokens need {needed}")
        if results.dim() == 3:
            results = sum_reduce(results, weights=dispatched.weights, ids=dispatched.ids, backend=self._backend)

        # The slots whose message did not fit point at one more row.
        returned = results.new_empty((sum(dispatched._sent) + 1, width))
        if self.capacity is not None:
            returned[-1].fill_(math.nan)
        sizes = dispatched._sent, dispatched._received
        dist.all_to_all_single(returned[:-1], results.detach().contiguous(), *sizes, self.group)
        return sum_reduce(returned, rows=dispatched._rows, shared=shared, out=out, backend=self._backend)

    def check_capacity(self) -> None:
        """Raise `CapacityError` on every rank if any has overflowed since the last check. It waits for the GPU."""
        if self.capacity is None:
            return
        needs = self._most_sent.new_empty(self.ranks * self.ranks)
        dist.all_gather(list(needs.chunk(self.ranks)), self._most_sent, self.group)
        self._most_sent.zero_()
        if (most := int(needs.max())) > self.capacity:
            source, target = divmod(int(needs.argmax()), self.ranks)
            raise CapacityError(
                f"rank {source} had {most} tokens for rank {target} but capacity is {self.capacity}, "
                "so the results of those that did not fit are NaN"
            )

    def move_experts(self, experts: Experts | Mapping[str, Tensor], old: Tensor, new: Tensor) -> int:
        """Change one layer's slots from holding the experts `old` to holding `new`, and return how many changed.

        `old` and `new` are that layer's row of two placements' `to_logical`. `experts` is this rank's weights, with
        their scales and biases, or a dict of any tensors that have a row for each of its slots. All are overwritten in
        place, so a captured graph goes on using them.
        """
        return move_experts(experts, old, new, self.physical_experts, self.device, self.group)

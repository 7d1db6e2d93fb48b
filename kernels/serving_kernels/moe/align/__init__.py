"""Sort the routed slots by expert, into blocks for a grouped matrix product."""

import torch

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ._types import MAX_ENTRIES, MAX_EXPERTS, Alignment, checked_experts, empty_alignment


def table_case(ids: torch.Tensor, num_experts: int, block_size: int) -> dict[str, Value]:
    return {"experts": num_experts, "top_k": ids.shape[1], "tokens": next_power_of_2(ids.shape[0])}


@shipped_op(table_case=table_case, untuned="cuda", empty=empty_alignment)
def align_blocks(ids: torch.Tensor, num_experts: int, block_size: int, *, backend: str = "auto") -> Alignment:
    """Group the slots of `ids` [tokens, top_k] by expert, padding each group to a multiple of `block_size`.

    Slot t * top_k + j is `ids[t, j]`. Each expert's slots are in ascending order, and slots whose id is outside
    [0, num_experts) are dropped. The results' shapes depend only on the arguments' shapes.
    """
    num_experts = checked_experts(ids, num_experts)
    block_size = check.integer("block_size", block_size, 1, MAX_ENTRIES // num_experts, "or the padding would overflow")
    return align_blocks.backends.run(backend, ids, num_experts, block_size)

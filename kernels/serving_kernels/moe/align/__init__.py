"""Sort the routed slots by expert, into blocks for a grouped matrix product."""

import torch

from ... import _arguments as check
from ..._compiling import call_op
from ...runtime._backends import Backends, power_of_two
from ...runtime._replay import replayable
from ...runtime._table_format import Value
from ._types import MOST_PLACES, Alignment, checked_experts, empty_alignment

__all__ = ["Alignment", "align_blocks"]


def _case(ids: torch.Tensor, num_experts: int, block_size: int) -> dict[str, Value]:
    return {"experts": num_experts, "top_k": ids.shape[1], "tokens": power_of_two(ids.shape[0])}


_backends = Backends("align_blocks", __name__, untuned="cuda", case=_case, empty=empty_alignment)


def align_blocks(ids: torch.Tensor, num_experts: int, block_size: int, *, backend: str = "auto") -> Alignment:
    """Group the slots of `ids` [tokens, top_k] by expert, padding each expert's to a multiple of `block_size`.

    Slot t * top_k + j is `ids[t, j]`. Slots ascend within an expert, and those whose id is outside
    [0, num_experts) are dropped. The results' shapes depend only on the arguments' shapes.
    """
    if torch.compiler.is_compiling():
        return Alignment(*call_op(torch.ops.serving_kernels.align_blocks, ids, num_experts, block_size, backend))
    return _align_blocks(ids, num_experts, block_size, backend)


@replayable()
def _align_blocks(ids: torch.Tensor, num_experts: int, block_size: int, backend: str) -> Alignment:
    num_experts = checked_experts(ids, num_experts)
    block_size = check.integer("block_size", block_size, 1, MOST_PLACES // num_experts, "or the padding would overflow")
    return _backends.run(backend, ids.device, ids, num_experts, block_size)

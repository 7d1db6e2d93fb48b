"""Copy each token's activations to its experts' rows."""

import torch

from ... import _arguments as check
from ..._compiling import call_op
from ...runtime._backends import Backends, power_of_two
from ...runtime._replay import replayable
from ...runtime._table_format import Value
from ..align._types import checked_experts
from ._types import Permutation, empty_permutation

__all__ = ["Permutation", "permute"]


def _case(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int) -> dict[str, Value]:
    tokens, top_k = ids.shape
    row_bytes = hidden.shape[1] * hidden.itemsize
    return {"top_k": top_k, "row_bytes": row_bytes, "experts": num_experts, "tokens": power_of_two(tokens)}


_backends = Backends("permute", __name__, untuned="cuda", case=_case, empty=empty_permutation)


def permute(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int, *, backend: str = "auto") -> Permutation:
    """A row of `hidden` [tokens, width] for each slot of `ids` [tokens, top_k], sorted by expert.

    Slots ascend within an expert, and those whose id is outside [0, num_experts) are dropped.
    `sum_reduce(..., rows=rows)` undoes the permutation.
    """
    if torch.compiler.is_compiling():
        return Permutation(*call_op(torch.ops.serving_kernels.permute, hidden, ids, num_experts, backend))
    return _permute(hidden, ids, num_experts, backend)


@replayable()
def _permute(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int, backend: str) -> Permutation:
    check.tensor("hidden", hidden, check.FLOATS, (2,))
    num_experts = checked_experts(ids, num_experts)
    check.on_device("ids", ids, hidden.device)
    if ids.shape[0] != hidden.shape[0]:
        raise ValueError(f"ids has {ids.shape[0]} rows but hidden has {hidden.shape[0]} tokens")
    return _backends.run(backend, hidden.device, hidden, ids, num_experts)

"""Copy each token's activations to its experts' rows."""

import torch

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ..align import checked_experts
from ._types import Permutation, empty_permutation


def table_case(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int) -> dict[str, Value]:
    tokens, top_k = ids.shape
    row_bytes = hidden.shape[1] * hidden.itemsize
    return {"top_k": top_k, "row_bytes": row_bytes, "experts": num_experts, "tokens": next_power_of_2(tokens)}


@shipped_op(table_case=table_case, untuned="cuda", empty=empty_permutation)
def permute(hidden: torch.Tensor, ids: torch.Tensor, num_experts: int, *, backend: str = "auto") -> Permutation:
    """Copy each token's row of `hidden` [tokens, width] once per slot of `ids` [tokens, top_k], sorted by expert.

    Each expert's slots are in ascending order, and slots whose id is outside [0, num_experts) are dropped.
    `sum_reduce(..., rows=rows)` undoes the permutation.
    """
    check.tensor("hidden", hidden, check.FLOATS, (2,))
    num_experts = checked_experts(ids, num_experts)
    if ids.shape[0] != hidden.shape[0]:
        raise ValueError(f"ids has {ids.shape[0]} rows but hidden has {hidden.shape[0]} tokens")
    return permute.backends.run(backend, hidden, ids, num_experts)

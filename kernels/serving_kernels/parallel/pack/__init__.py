"""Copy each token once for each rank that holds one of its experts."""

from torch import Tensor

from ...moe.experts import check_routing
from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ..placement import checked_ranks
from ._types import PackedTokens, empty_packed

MAX_RANKS = 1024


def table_case(
    hidden: Tensor, weights: Tensor, ids: Tensor, physical_experts: int, ranks: int, capacity: int | None, fp8: bool
) -> dict[str, Value]:
    row_bytes, copies = hidden.shape[1] * hidden.itemsize, min(ids.shape[1], ranks)
    return {"fp8": fp8, "row_bytes": row_bytes, "copies": copies, "tokens": next_power_of_2(ids.shape[0])}


def checked_sizes(physical_experts: int, ranks: int, capacity: int | None) -> tuple[int, int, int | None]:
    physical_experts = check.integer("physical_experts", physical_experts, 1)
    ranks = checked_ranks(check.integer("ranks", ranks, 1, MAX_RANKS), physical_experts)
    if capacity is not None:
        capacity = check.integer("capacity", capacity, 1, (2**31 - 1) // ranks)
    return physical_experts, ranks, capacity


@shipped_op(table_case=table_case, untuned="triton", empty=empty_packed)
def pack_tokens(
    hidden: Tensor,
    weights: Tensor,
    ids: Tensor,
    physical_experts: int,
    ranks: int,
    *,
    capacity: int | None = None,
    fp8: bool = False,
    backend: str = "auto",
) -> PackedTokens:
    """Make the messages that `ExpertParallel.dispatch` sends, from `hidden` [tokens, H] and its routing.

    `weights` and `ids` are [tokens, top_k]. A slot whose id is outside [0, physical_experts) is skipped.

    capacity: gives each rank this many rows. Its first tokens take them, and the spare rows have only absent slots.
        Without it, the ranks' rows follow one another, and the rows after `counts.sum()` are not written.
    fp8: quantises each 128 columns of a token to e4m3, with one fp32 scale.
    """
    check.tensor("hidden", hidden, check.FLOATS, (2,))
    check_routing(hidden, weights, ids)
    check.one_of("fp8", fp8, (True, False))
    if not hidden.shape[1]:
        raise ValueError(f"hidden has shape {list(hidden.shape)} but needs at least one column")
    sizes = checked_sizes(physical_experts, ranks, capacity)
    return pack_tokens.backends.run(backend, hidden, weights, ids, *sizes, bool(fp8))

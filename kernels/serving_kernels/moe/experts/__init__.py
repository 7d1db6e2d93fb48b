"""Run each token through its experts, and sum their weighted outputs."""

from torch import Tensor

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2
from ..postprocess import MAX_SHARED_EXPERTS, MAX_SLOTS
from ._packed_layout import GROUP_SIZES, INT4, MXFP4, PACKED_FORMATS, unpack_codes, unpack_scales
from ._types import (
    ACTIVATIONS,
    FP8,
    GPT_OSS_ALPHA,
    GPT_OSS_LIMIT,
    SCALE_BLOCK,
    Experts,
    check_hidden,
    checked_output,
    require_fp8_support,
)

MAX_TOP_K = MAX_SLOTS + MAX_SHARED_EXPERTS  # the most columns that the router gives


def check_routing(hidden: Tensor, weights: Tensor, ids: Tensor) -> None:
    check.tensor("ids", ids, check.INTEGERS, (2,))
    check.tensor("weights", weights, check.FLOATS, (2,))
    if ids.shape[0] != hidden.shape[0]:
        raise ValueError(f"ids has {ids.shape[0]} rows but hidden has {hidden.shape[0]}")
    if not 1 <= ids.shape[1] <= MAX_TOP_K:
        raise ValueError(f"ids has {ids.shape[1]} columns but must have 1 to {MAX_TOP_K}")
    if weights.shape != ids.shape:
        raise ValueError(f"weights has shape {list(weights.shape)} but ids has {list(ids.shape)}")


def _format(experts: Experts) -> str:
    if experts.packing is not None:
        return MXFP4 if experts.packing == MXFP4 else INT4
    return "fp8" if experts.gate_up.dtype == FP8 else "16-bit"


def table_case(
    hidden: Tensor, experts: Experts, weights: Tensor, ids: Tensor, shared: Tensor | None, out: Tensor
) -> dict[str, Value]:
    tokens = next_power_of_2(hidden.shape[0])
    return {
        "format": _format(experts),
        "intermediate": experts.intermediate_size,
        "hidden": experts.hidden_size,
        # The best tiles follow from this, whichever numbers of experts and tokens it comes from.
        "slots_per_expert": tokens * ids.shape[1] / experts.num_experts,
        "experts": experts.num_experts,
        "top_k": ids.shape[1],
        "tokens": tokens,
    }


@shipped_op(table_case=table_case, untuned="triton", writes="out")
def fused_experts(
    hidden: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    shared: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Run each row of `hidden` [tokens, H] through its experts, and return the weighted sum [tokens, H].

    `weights` and `ids` are [tokens, top_k]. A slot whose id is outside [0, E) is skipped, and its weight may be NaN.
    With fp8 experts, the input of each product is quantised per token and 128 columns. With 4-bit experts, each weight
    is rounded to the dtype of `hidden` as it is loaded.

    The slots are added in fp32, and then `shared` [tokens, H] is added. A call always gives the same bits.
    `out` receives the result. It may be `hidden` or `shared` itself, but otherwise must share no memory with an input.
    """
    check_hidden(hidden, experts)
    check_routing(hidden, weights, ids)
    out = checked_output(out, hidden, shared, experts, weights=weights, ids=ids)
    fused_experts.backends.run(backend, hidden, experts, weights, ids, shared, out)
    return out

"""Turn the tokens that arrived in fp8 back into 16 or 32 bits."""

import torch
from torch import Tensor

from ...moe.experts import FP8, SCALE_BLOCK
from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.overlap import Overlap, overlap
from ...runtime.sizes import cdiv, next_power_of_2


def table_case(values: Tensor, scales: Tensor, ids: Tensor, hidden: Tensor) -> dict[str, Value]:
    return {"itemsize": hidden.itemsize, "hidden": hidden.shape[1], "tokens": next_power_of_2(hidden.shape[0])}


@shipped_op(table_case=table_case, untuned="triton", writes="hidden")
def unpack_tokens(values: Tensor, scales: Tensor, ids: Tensor, hidden: Tensor, *, backend: str = "auto") -> None:
    """Multiply each 128 columns of `values` [tokens, H], in e4m3, by their one of `scales`, and write them to `hidden`.

    A token whose `ids` [tokens, top_k] are all negative is neither read nor written, so spare capacity costs little.
    """
    check.tensor("values", values, (FP8,), (2,))
    check.tensor("scales", scales, (torch.float32,), (2,))
    check.tensor("ids", ids, check.INTEGERS, (2,))
    check.tensor("hidden", hidden, check.FLOATS, (2,))
    tokens, width = shape = list(values.shape)
    reason = f"values is {shape}"
    check.shape("scales", scales, [tokens, cdiv(width, SCALE_BLOCK)], reason)
    check.shape("ids", ids, [tokens, max(ids.shape[1], 1)], reason)
    check.shape("hidden", hidden, shape, reason)
    check.distinct_rows("hidden", hidden)
    for name, tensor in (("values", values), ("scales", scales), ("ids", ids)):
        if overlap(tensor, hidden):
            raise Overlap(f"hidden overlaps {name}, so a result could overwrite what is still to be read")
    unpack_tokens.backends.run(backend, values, scales, ids, hidden)

"""`sum_reduce` with weights, absent slots, permuted rows or a shared expert.

It has its own kernels and tables. It must load a token's indices before its activations, and may then skip most of
the slots, so its best configs differ from those of the plain sum.
"""

from torch import Tensor

from ...runtime.dispatch import Backends, Value
from ...runtime.sizes import next_power_of_2


def table_case(
    x: Tensor,
    out: Tensor,
    scale: float,
    weights: Tensor | None,
    ids: Tensor | None,
    rows: Tensor | None,
    shared: Tensor | None,
) -> dict[str, Value]:
    # How many slots are absent is known only to the GPU, but a caller who passes ids expects some.
    return {
        "masked": ids is not None,
        "itemsize": x.itemsize,
        "top_k": (x if rows is None else rows).shape[1],
        "hidden": out.shape[1],
        "tokens": next_power_of_2(out.shape[0]),
    }


backends = Backends("fused_reduce", __name__, untuned="cuda", table_case=table_case)

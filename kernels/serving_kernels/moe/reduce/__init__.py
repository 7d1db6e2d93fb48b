"""Sum each token's expert outputs."""

import torch

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.overlap import Overlap, overlap
from ...runtime.sizes import next_power_of_2
from .. import fused_reduce


def table_case(x: torch.Tensor, out: torch.Tensor, scale: float) -> dict[str, Value]:
    tokens, top_k, hidden = x.shape
    return {"itemsize": x.itemsize, "top_k": top_k, "hidden": hidden, "tokens": next_power_of_2(tokens)}


@shipped_op(table_case=table_case, untuned="cuda", writes="out")
def sum_reduce(
    x: torch.Tensor,
    *,
    scale: float = 1.0,
    weights: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Sum each token's expert outputs, reducing `x` [tokens, top_k, hidden] to [tokens, hidden], in `out` if given.

    `weights`, `ids` and `rows` are [tokens, top_k]. With `rows`, `x` is [any, hidden] and a slot's values are
    `x[rows[t, j]]`. A slot whose id is negative, or whose row is outside `x`, is never read.

    The slots are weighted and added in order in fp32, multiplied by `scale`, added to `shared` [tokens, hidden]
    and rounded once, so every back end gives the same bits. `out` may be `shared` itself, but otherwise must
    share no memory with an input.
    """
    check.tensor("x", x, check.FLOATS, (3,) if rows is None else (2,))
    if rows is not None:
        check.tensor("rows", rows, check.INTEGERS, (2,))
    slots = x.shape[:2] if rows is None else rows.shape
    shape = (slots[0], x.shape[-1])
    for name, tensor, dtypes in (("weights", weights, check.FLOATS), ("ids", ids, check.INTEGERS)):
        if tensor is not None:
            check.tensor(name, tensor, dtypes, (2,))
            if tensor.shape != slots:
                raise ValueError(f"{name} has shape {list(tensor.shape)} but the slots are {list(slots)}")
    for name, tensor in (("shared", shared), ("out", out)):
        if tensor is not None:
            check.tensor(name, tensor, (x.dtype,), (2,))
            if tensor.shape != shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)} but x reduces to {list(shape)}")
    if out is None:
        out = x.new_empty(shape)
    else:
        _check_writable(out, x=x, weights=weights, ids=ids, rows=rows, shared=shared)

    if weights is None and ids is None and rows is None and shared is None:
        sum_reduce.backends.run(backend, x, out, scale)
    else:
        fused_reduce.backends.run(backend, x, out, scale, weights, ids, rows, shared)
    return out


def _check_writable(out: torch.Tensor, **inputs: torch.Tensor | None) -> None:
    check.distinct_rows("out", out)
    for name, tensor in inputs.items():
        if tensor is not None and overlap(tensor, out):
            in_place = name == "shared" and (tensor.data_ptr(), tensor.stride(0)) == (out.data_ptr(), out.stride(0))
            if not in_place:
                raise Overlap(f"out overlaps {name}, so a sum could overwrite what is still to be read")

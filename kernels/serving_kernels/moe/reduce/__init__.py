"""Sum each token's expert outputs."""

import torch

from ... import _arguments as check
from ...runtime._backends import Backends, power_of_two
from ...runtime._table_format import Value

__all__ = ["sum_reduce"]


def _case(x: torch.Tensor, out: torch.Tensor, scale: float) -> dict[str, Value]:
    tokens, top_k, hidden = x.shape
    return {"itemsize": x.itemsize, "top_k": top_k, "hidden": hidden, "tokens": power_of_two(tokens)}


_backends = Backends("sum_reduce", __name__, untuned="cuda", case=_case)


def sum_reduce(
    x: torch.Tensor, *, scale: float = 1.0, out: torch.Tensor | None = None, backend: str = "auto"
) -> torch.Tensor:
    """Reduce `x` [tokens, top_k, hidden] to [tokens, hidden], in `out` if it is given.

    The slots are added in order in fp32, multiplied by `scale` and rounded once, so every back end
    gives the same bits. `out` must share no memory with `x`.
    """
    check.tensor("x", x, check.FLOATS, (3,))
    scale = check.number("scale", scale)
    tokens, _, hidden = x.shape
    if out is None:
        out = x.new_empty(tokens, hidden)
    else:
        check.tensor("out", out, (x.dtype,), (2,), x.device)
        if out.shape != (tokens, hidden):
            raise ValueError(f"out has shape {list(out.shape)} but x reduces to {[tokens, hidden]}")
        check.distinct_rows("out", out)
    _backends.run(backend, x.device, x, out, scale)
    return out

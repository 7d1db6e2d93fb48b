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


def _overlap(x: torch.Tensor, out: torch.Tensor) -> bool:
    (tokens, top_k, hidden), (token_stride, slot_stride, _) = x.shape, x.stride()
    offset = (out.data_ptr() - x.data_ptr()) // x.itemsize
    token_span, out_stride = (top_k - 1) * slot_stride + hidden, out.stride(0)
    if not -((tokens - 1) * out_stride + hidden) < offset < (tokens - 1) * token_stride + token_span:
        return False
    # Each row of `out` may also lie in the gap after a token's slots.
    in_gaps = out_stride == token_stride > 0 and token_span <= offset % token_stride <= token_stride - hidden
    return not (in_gaps or x.is_meta or x.numel() == 0)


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
        if _overlap(x, out):
            raise ValueError("out overlaps x, so a sum could overwrite slots that are still to be read")
        check.mark_written(out)
    _backends.run(backend, x.device, x, out, scale)
    return out

"""The specification of `sum_reduce`."""

import torch


def sum_reduce(x: torch.Tensor, out: torch.Tensor, scale: float) -> None:
    total = torch.zeros_like(out, dtype=torch.promote_types(x.dtype, torch.float32))
    for slot in x.unbind(1):
        total += slot
    out.copy_(total * scale)

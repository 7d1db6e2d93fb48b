"""The specification of `sum_reduce` with weights, ids, rows or a shared expert."""

import torch
from torch import Tensor


def fused_reduce(
    x: Tensor,
    out: Tensor,
    scale: float,
    weights: Tensor | None,
    ids: Tensor | None,
    rows: Tensor | None,
    shared: Tensor | None,
) -> None:
    total = torch.zeros_like(out, dtype=torch.promote_types(x.dtype, torch.float32))
    for slot in range((x if rows is None else rows).shape[1] if len(x) else 0):
        present = torch.ones_like(total[:, :1], dtype=torch.bool) if ids is None else ids[:, slot, None] >= 0
        if rows is None:
            term = x[:, slot].to(total.dtype)
        else:
            present = present & (rows[:, slot, None] >= 0) & (rows[:, slot, None] < len(x))
            term = x[rows[:, slot].clamp(0, len(x) - 1)].to(total.dtype)
        if weights is not None:
            term = term * weights[:, slot, None]
        total += torch.where(present, term, 0)  # not a multiply by 0, since an absent slot may hold NaN
    out.copy_(total * scale if shared is None else total * scale + shared)

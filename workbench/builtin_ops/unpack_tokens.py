"""`unpack_tokens`: its cases and config space."""

from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe.experts.reference import quantize
from serving_kernels.parallel import unpack as public
from serving_kernels.parallel.unpack import reference, triton_impl

from ..declaring import grid, op
from ._producers import arrival


def inputs(
    tokens: int, hidden: int = 7168, top_k: int = 8, used: float = 1.0, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Any]:
    """The first `used` of the tokens have an expert, each in one slot."""
    values, scales = quantize(torch.randn(tokens, hidden) * torch.rand(tokens, 1))
    rows = torch.arange(tokens)[:, None]
    ids = torch.where((rows < used * tokens) & (torch.arange(top_k) == rows % top_k), 0, -1).int()
    out = torch.zeros(tokens, hidden, dtype=dtype)
    return {"values": values.contiguous(), "scales": scales.contiguous(), "ids": ids, "hidden": out}


def nbytes(values: Tensor, scales: Tensor, ids: Tensor, hidden: Tensor) -> int:
    used = int((ids >= 0).any(1).sum())
    return ids.nbytes + used * sum(tensor[:1].nbytes for tensor in (values, scales, hidden))


unpack_tokens = op(
    inputs=inputs,
    writes=["hidden"],
    cases=grid(tokens=[8, 1024, 16384]) + grid(tokens=1024, used=0.25),
    checks=[
        {"tokens": 0, "hidden": 24},
        {"tokens": 5, "hidden": 1153, "top_k": 3, "used": 0.7, "dtype": torch.float16},
    ],
    nbytes=nbytes,
    producer=arrival,
    contiguous="rows",
    table_case=public.table_case,
)(reference.unpack_tokens)


@unpack_tokens.impl
def auto(values: Tensor, scales: Tensor, ids: Tensor, hidden: Tensor) -> None:
    sk.unpack_tokens(values, scales, ids, hidden)


unpack_tokens.impl(triton_impl.unpack_tokens, name="triton", BLOCK=[1024, 2048, 4096, 8192], num_warps=[2, 4, 8])

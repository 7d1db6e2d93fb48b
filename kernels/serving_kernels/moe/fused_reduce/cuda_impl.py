"""The fused reduce in CUDA C++: the launcher of fused_reduce.cu."""

from typing import Any

from torch import Tensor

from ...runtime.cuda import Defines, element_type, pack_width, shipped_kernel
from ...runtime.sizes import cdiv

_KERNEL = shipped_kernel("moe/fused_reduce/fused_reduce.cu", "fused_reduce")


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    return {"SLOTS": 2, "PACKS": 2} if case["masked"] and case["tokens"] > 128 else {}


def fused_reduce(
    x: Tensor,
    out: Tensor,
    scale: float,
    weights: Tensor | None,
    ids: Tensor | None,
    rows: Tensor | None,
    shared: Tensor | None,
    *,
    THREADS: int = 128,
    SLOTS: int = 8,
    PACKS: int = 1,
    STREAM: bool = False,
    PDL: bool = True,
) -> None:
    if not out.numel():
        return
    (tokens, hidden), top_k = out.shape, (x if rows is None else rows).shape[1]
    width, threads = pack_width(x, out, out if shared is None else shared), max(THREADS, 32)
    blocks_per_token = cdiv(hidden, threads * PACKS * width)
    defines: Defines = {
        "ELEMENT": x.dtype,
        "WEIGHT": element_type(weights),
        "ID": element_type(ids),
        "ROW": element_type(rows),
        "WEIGHTED": weights is not None,
        "MASKED": ids is not None,
        "GATHERED": rows is not None,
        "SHARED": shared is not None,
        "WIDTH": width,
        "THREADS": threads,
        "SLOTS": SLOTS,
        "PACKS": PACKS,
        "STREAM": STREAM,
    }
    optional = (weights, ids, rows, shared)
    _KERNEL.launch(
        tokens * blocks_per_token, threads,
        x, out, *optional, x.stride(0), x.stride(1), out.stride(0),
        *(0 if tensor is None else tensor.stride(0) for tensor in optional),
        x.shape[0], top_k, hidden, blocks_per_token, scale,
        defines=defines, dependent=PDL,
    )  # fmt: skip

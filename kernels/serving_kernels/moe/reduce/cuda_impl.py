"""`sum_reduce` in CUDA C++: the launcher of sum_reduce.cu."""

from typing import Any

from torch import Tensor

from ...runtime.cuda import Defines, pack_width, shipped_kernel
from ...runtime.sizes import cdiv

_KERNEL = shipped_kernel("moe/reduce/sum_reduce.cu", "sum_reduce")

# Each unrolled slot takes four registers per pack. Above this many, one run-time loop serves every top_k.
_MAX_SLOTS_UNROLLED = 16

# A small batch is latency-bound, and small blocks spread it over more SMs.
# A large batch is bandwidth-bound, and large blocks read longer contiguous runs of each row.
_SMALL_BATCH = {"THREADS": 64, "PACKS": 1, "STREAM": True}
_LARGE_BATCH = {"THREADS": 256, "PACKS": 1, "STREAM": False}
_MAX_SMALL_BATCH = 128


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    return _SMALL_BATCH if case["tokens"] <= _MAX_SMALL_BATCH else _LARGE_BATCH


def sum_reduce(
    x: Tensor, out: Tensor, scale: float, *, THREADS: int = 256, PACKS: int = 1, STREAM: bool = False, PDL: bool = True
) -> None:
    tokens, top_k, hidden = x.shape
    if not out.numel():
        return
    width = pack_width(x, out)
    blocks_per_token = cdiv(hidden, THREADS * PACKS * width)
    defines: Defines = {
        "ELEMENT": x.dtype,
        "TOP_K": top_k if top_k <= _MAX_SLOTS_UNROLLED else 0,
        "WIDTH": width,
        "THREADS": THREADS,
        "PACKS": PACKS,
        "STREAM": STREAM,
    }
    _KERNEL.launch(
        tokens * blocks_per_token, THREADS,
        x, out, x.stride(0), x.stride(1), out.stride(0), top_k, hidden, blocks_per_token, scale,
        defines=defines, dependent=PDL,
    )  # fmt: skip

"""`permute` in CUDA C++: the launcher of permute.cu and copy.cu."""

import torch

from ...runtime.cuda import Defines, pack_width, shipped_kernel
from ...runtime.sizes import cdiv, next_power_of_2
from ..align.cuda_impl import launch_sort, untuned  # noqa: F401, since `Backends` looks `untuned` up here
from ._types import Permutation, empty_permutation

_FIND_ROWS = shipped_kernel("moe/permute/permute.cu", "find_rows")
_COPY_ROWS = shipped_kernel("moe/permute/copy.cu", "copy_rows")

_SORT_WARPS, _SORT_BLOCKS = 8, 64


def permute(
    hidden: torch.Tensor,
    ids: torch.Tensor,
    num_experts: int,
    *,
    THREADS: int = 128,
    STREAM: bool = False,
    TWO_PASS: bool = False,
    PDL: bool = True,
) -> Permutation:
    out = empty_permutation(hidden, ids, num_experts)
    launch_sort(_FIND_ROWS, ids, num_experts, 1, (out.offsets, out.rows), _SORT_WARPS, _SORT_BLOCKS, TWO_PASS, PDL)
    if out.hidden.numel():
        (tokens, columns), width = hidden.shape, pack_width(hidden, out.hidden)
        threads = min(THREADS, max(32, next_power_of_2(columns // width)))  # idle threads would cost occupancy
        blocks_per_token = cdiv(columns, threads * width)
        defines: Defines = {
            "ELEMENT": hidden.dtype,
            "WIDTH": width,
            "TOP_K": ids.shape[1],
            "THREADS": threads,
            "STREAM": STREAM,
        }
        _COPY_ROWS.launch(
            tokens * blocks_per_token, threads,
            hidden, hidden.stride(0), out.rows, out.hidden, columns, blocks_per_token,
            defines=defines, dependent=PDL,
        )  # fmt: skip
    return out

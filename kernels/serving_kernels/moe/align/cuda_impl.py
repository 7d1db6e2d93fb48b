"""`align_blocks` in CUDA C++: the launcher of align.cu, and of any other kernel that is built on sort.cuh."""

from typing import Any

import torch

from ...runtime.cuda import CudaKernel, Defines, pack_width, shipped_kernel
from ...runtime.sizes import cdiv, next_power_of_2
from ._types import Alignment, empty_alignment

_COUNT = shipped_kernel("moe/align/count.cu", "count_runs")
_ALIGN = shipped_kernel("moe/align/align.cu", "align")

# Each warp has a counter for each expert, and all of them must fit in shared memory.
_MAX_COUNTERS = 8192
# With a single pass, every block counts every id. From about this many slots, a second launch is cheaper.
_MIN_TWO_PASS_SLOTS = 2**15
# Above this many slots, two passes are so much cheaper that they are used whatever the config says.
_MAX_ONE_PASS_SLOTS = 2**17


def launch_sort(
    kernel: CudaKernel,
    ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    outputs: tuple[Any, ...],
    warps: int,
    max_blocks: int,
    two_pass: bool,
    dependent: bool,
) -> None:
    (tokens, top_k), count = ids.shape, ids.numel()
    warps = min(warps, _MAX_COUNTERS // next_power_of_2(num_experts))
    slots_per_warp = max(32, next_power_of_2(cdiv(count, warps * max_blocks)))
    # A warp pads one expert at a time, so blocks that get no slots still have work.
    warps_wanted = max(cdiv(count, slots_per_warp), num_experts if block_size > 1 else 1)
    blocks = min(max_blocks, cdiv(warps_wanted, warps))
    # This uses the rounded batch size, so that warming up at the powers of two compiles both variants.
    two_pass = two_pass or next_power_of_2(tokens) * top_k > _MAX_ONE_PASS_SLOTS
    defines: Defines = {
        "ID": ids.dtype,
        "WIDTH": pack_width(ids),
        "TOP_K": 0 if ids.stride(0) == top_k else top_k,
        "EXPERTS": num_experts,
        "BLOCK_SIZE": block_size,
        "WARPS": warps,
        "TWO_PASS": two_pass,
    }
    histograms = ids.new_empty((blocks, num_experts), dtype=torch.int32) if two_pass else None
    inputs = (ids, ids.stride(0), count, slots_per_warp.bit_length() - 1, histograms)
    if two_pass:
        _COUNT.launch(blocks, 32 * warps, *inputs, defines=defines, dependent=dependent)
    kernel.launch(blocks, 32 * warps, *inputs, *outputs, defines=defines, dependent=dependent)


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    return {"TWO_PASS": case["tokens"] * case["top_k"] >= _MIN_TWO_PASS_SLOTS}


def align_blocks(
    ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    *,
    WARPS: int = 8,
    BLOCKS: int = 64,
    TWO_PASS: bool = False,
    PDL: bool = True,
) -> Alignment:
    """`BLOCKS` is the maximum number of blocks in the grid."""
    out = empty_alignment(ids, num_experts, block_size)
    launch_sort(_ALIGN, ids, num_experts, block_size, (*out, len(out.block_experts)), WARPS, BLOCKS, TWO_PASS, PDL)
    return out

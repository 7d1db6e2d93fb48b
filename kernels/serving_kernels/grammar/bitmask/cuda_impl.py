"""`apply_bitmask` in CUDA C++: the launcher of bitmask.cu."""

import torch

from ...runtime.cuda import Defines, element_type, shipped_kernel
from .layout import blocks_per_row, is_aligned

_KERNEL = shipped_kernel("grammar/bitmask/bitmask.cu", "apply_bitmask")


def mask_layout(logits: torch.Tensor, vocab_size: int, columns: int, threads: int, packs: int) -> tuple[int, Defines]:
    """The number of blocks per row, and the macros of mask.cuh."""
    threads = max(threads, 32)
    return blocks_per_row(logits, columns, threads * packs * 16 // logits.itemsize), {
        "ELEMENT": logits.dtype,
        "VOCAB": vocab_size,
        "COLUMNS": columns,
        "ALIGNED": is_aligned(logits),
        "THREADS": threads,
        "PACKS": packs,
    }


def apply_bitmask(
    logits: torch.Tensor,
    bitmask: torch.Tensor,
    vocab_size: int,
    indices: torch.Tensor | None,
    *,
    THREADS: int = 256,
    PACKS: int = 2,
    BLEND: bool = True,
    STREAM: bool = False,
    PDL: bool = True,
) -> None:
    if logits.dim() == 1 or bitmask.dim() == 1:
        logits, bitmask = torch.atleast_2d(logits, bitmask)
    rows, columns = min(logits.shape[0], bitmask.shape[0]), logits.shape[1]
    selected = rows if indices is None else indices.shape[0]
    if rows and selected and columns:
        blocks, defines = mask_layout(logits, vocab_size, columns, THREADS, PACKS)
        defines |= {"INDEXED": indices is not None, "INDEX": element_type(indices), "BLEND": BLEND, "STREAM": STREAM}
        _KERNEL.launch(
            selected * blocks, max(THREADS, 32), logits, bitmask, indices, logits.stride(0), bitmask.stride(0), rows,
            defines=defines, dependent=PDL,
        )  # fmt: skip

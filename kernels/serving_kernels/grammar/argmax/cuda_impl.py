"""`masked_argmax` in CUDA C++: the launcher of argmax.cu."""

import torch
from torch import Tensor

from ...runtime.cuda import shipped_kernel
from ..bitmask.cuda_impl import mask_layout

_BEST_OF_BLOCKS = shipped_kernel("grammar/argmax/argmax.cu", "best_of_blocks")
_BEST_OF_ROWS = shipped_kernel("grammar/argmax/argmax.cu", "best_of_rows")


def masked_argmax(
    logits: Tensor, bitmask: Tensor, vocab_size: int, *, THREADS: int = 256, PACKS: int = 4, PDL: bool = True
) -> Tensor:
    rows, threads = logits.shape[0], max(THREADS, 32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    if not (rows and vocab_size):
        return tokens.fill_(-1)
    blocks, defines = mask_layout(logits, vocab_size, vocab_size, threads, PACKS)
    bests = bitmask.new_empty((rows, blocks, 2))
    _BEST_OF_BLOCKS.launch(
        rows * blocks, threads, logits, bitmask, logits.stride(0), bitmask.stride(0), bests,
        defines=defines, dependent=PDL,
    )  # fmt: skip
    _BEST_OF_ROWS.launch(rows, threads, bests, tokens, defines=defines, dependent=PDL)
    return tokens

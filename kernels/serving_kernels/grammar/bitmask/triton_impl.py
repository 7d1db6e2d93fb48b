"""`apply_bitmask` in Triton: one program for each block of a row's columns."""

import torch
import triton
import triton.language as tl

from ...runtime.triton import await_previous_kernel, launch_options
from .layout import blocks_per_row, is_aligned, misalignment
from .mask_kernels import bits_from, block_start, is_allowed

_BANNED = tl.constexpr(-float("inf"))


@triton.jit
def _ban_elements(row, words, start, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Store -inf to each banned column. It reads no logits, so it waits for memory only once."""
    columns = start + tl.arange(0, BLOCK)
    # Without this hint each thread gets a run of columns, and a warp's scalar stores are not coalesced.
    columns = tl.max_contiguous(columns, 1)
    tl.store(row + columns, _BANNED, (columns >= 0) & (columns < WIDTH) & ~is_allowed(words, columns, VOCAB))


@triton.jit
def _ban_sectors(row, words, start, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """Mask whole 32-byte memory sectors: skip the allowed ones, overwrite the banned ones, and blend the mixed ones.

    Real masks are nearly all ones or nearly all zeros, so few sectors are mixed, and only those have to be read.
    """
    PACK: tl.constexpr = 128 // row.dtype.element_ty.primitive_bitwidth  # 16 bytes, half a sector
    ALL: tl.constexpr = (1 << 2 * PACK) - 1
    firsts, lanes = tl.arange(0, BLOCK // PACK)[:, None] * PACK, tl.arange(0, PACK)[None, :]
    sector = bits_from(words, start + (firsts & -(2 * PACK)), 2 * PACK, ALIGNED)
    allowed = (sector >> ((firsts & PACK) + lanes)) & 1 == 1
    pointers = tl.multiple_of(row + start, 16) + firsts + lanes
    old = tl.load(pointers, (sector != 0) & (sector != ALL))
    tl.store(pointers, tl.where(allowed, old, _BANNED), sector != ALL)


@triton.jit(do_not_specialize=["rows", "misalignment"], do_not_specialize_on_alignment=["bitmask", "indices"])
def _apply_bitmask(
    logits, bitmask, indices, logits_stride, bitmask_stride, rows, misalignment,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    ALIGNED: tl.constexpr, SECTORS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # The grid is 1-D, because a second axis is limited to 65535.
    index = (tl.program_id(0) // BLOCKS).to(tl.int64)
    await_previous_kernel(PDL)
    if indices is not None:
        index = tl.load(indices + index).to(tl.int64)
        if (index < 0) | (index >= rows):
            return
    row, words = logits + index * logits_stride, bitmask + index * bitmask_stride
    start = block_start(tl.program_id(0) % BLOCKS, index * logits_stride, logits, misalignment, BLOCK, ALIGNED)

    if SECTORS:  # noqa: SIM102
        if (start >= 0) & (start + BLOCK <= VOCAB):
            _ban_sectors(row, words, start, BLOCK, ALIGNED)
            return
    _ban_elements(row, words, start, VOCAB, WIDTH, BLOCK)


def apply_bitmask(
    logits: torch.Tensor,
    bitmask: torch.Tensor,
    vocab_size: int,
    indices: torch.Tensor | None,
    *,
    BLOCK: int = 2048,
    num_warps: int = 4,
    SECTORS: bool = True,
    PDL: bool = True,
) -> None:
    if logits.dim() == 1 or bitmask.dim() == 1:
        logits, bitmask = torch.atleast_2d(logits, bitmask)
    rows, width = min(logits.shape[0], bitmask.shape[0]), logits.shape[1]
    selected, block = rows if indices is None else indices.shape[0], max(BLOCK, 16)
    if rows and selected and width:
        blocks = blocks_per_row(logits, width, block)
        _apply_bitmask[(selected * blocks,)](
            logits, bitmask, indices, logits.stride(0), bitmask.stride(0), rows, misalignment(logits),
            vocab_size, width, block, blocks, is_aligned(logits), SECTORS,
            num_warps=num_warps, **launch_options(PDL, logits.device),
        )  # fmt: skip

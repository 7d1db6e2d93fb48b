"""`apply_bitmask` in Triton: one program for each block of a row's columns."""

import torch
import triton
import triton.language as tl

from ...runtime._triton_kernels import await_previous_kernel, launch_options

_BANNED = tl.constexpr(-float("inf"))


@triton.jit
def _ban_elements(row, words, start, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Store -inf to each banned column. It reads no logits, so it waits for memory only once."""
    columns = start + tl.arange(0, BLOCK)
    # Without this hint each thread gets a run of columns, and a warp's single stores scatter.
    columns = tl.max_contiguous(columns, 1)
    bits = tl.load(words + columns // 32, columns < VOCAB, other=0) >> (columns % 32)
    tl.store(row + columns, _BANNED, ((bits & 1) == 0) & (columns < WIDTH))


@triton.jit
def _ban_sectors(row, words, start, BLOCK: tl.constexpr):
    """Work in the 32-byte sectors that memory moves: skip, overwrite, or read and blend each one.

    Real masks are nearly all ones or nearly all zeros, so few sectors are mixed and need the read.
    """
    PACK: tl.constexpr = 128 // row.dtype.element_ty.primitive_bitwidth  # 16 bytes, half a sector
    ALL: tl.constexpr = (1 << 2 * PACK) - 1
    firsts = start + tl.arange(0, BLOCK // PACK)[:, None] * PACK
    lanes = tl.arange(0, PACK)[None, :]
    word = tl.load(words + firsts // 32)
    sector = (word >> (firsts & (32 - 2 * PACK))) & ALL
    allowed = ((word >> (firsts % 32 + lanes)) & 1) == 1
    old = tl.load(row + firsts + lanes, (sector != 0) & (sector != ALL))
    tl.store(row + firsts + lanes, tl.where(allowed, old, _BANNED), sector != ALL)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["bitmask", "indices"])
def _apply_bitmask(
    logits, bitmask, indices, logits_stride, bitmask_stride, rows,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SECTORS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # One flat grid: the second axis would stop at 65535.
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    index = (tl.program_id(0) // BLOCKS).to(tl.int64)
    start = tl.program_id(0) % BLOCKS * BLOCK
    await_previous_kernel(PDL)
    if indices is not None:
        index = tl.load(indices + index).to(tl.int64)
        if (index < 0) | (index >= rows):
            return
    row, words = logits + index * logits_stride, bitmask + index * bitmask_stride

    if SECTORS:  # noqa: SIM102
        if start + BLOCK <= VOCAB:
            _ban_sectors(row, words, start, BLOCK)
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
    programs = (rows if indices is None else indices.shape[0]) * -(-width // BLOCK)
    # Triton vectorises only where it can see this alignment. Elsewhere a blend would move single elements.
    aligned = logits.data_ptr() % 16 == 0 and logits.stride(0) % 16 == 0
    if programs and rows:
        _apply_bitmask[(programs,)](
            logits, bitmask, indices, logits.stride(0), bitmask.stride(0), rows,
            vocab_size, width, BLOCK, SECTORS and aligned,
            num_warps=num_warps, **launch_options(PDL, logits.device),
        )  # fmt: skip

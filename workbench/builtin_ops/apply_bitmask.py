"""`apply_bitmask`: its cases, config spaces and peers."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.grammar import bitmask as public
from serving_kernels.grammar.bitmask import cuda_impl, reference, triton_impl

from ..declaring import Unsupported, grid, op
from ._producers import language_model_head


@functools.cache
def _json_masks(words: int) -> Tensor:
    """gpt2's masks along one JSON document (scripts/record_masks.py), repeated to fill `words`."""
    with np.load(Path(__file__).with_name("json_masks.npz")) as recording:
        masks = recording["masks"][:, :-1]  # the last word is partly past the vocabulary
    return torch.from_numpy(np.tile(masks, math.ceil(words / masks.shape[1]))[:, :words].copy())


def inputs(
    rows: int,
    dtype: torch.dtype = torch.float32,
    vocab: int = 151936,
    masks: str = "json",
    padding: int = 0,
    picked: bool = False,
    flat: bool = False,
    finite: bool = True,
) -> dict[str, Any]:
    """`padding` widens the logits past the vocabulary, `picked` passes row indices, and `flat` passes a 1-D row."""
    logits, words = torch.randn(rows, vocab + padding, dtype=dtype), math.ceil(vocab / 32)
    if masks == "json":
        recorded = _json_masks(words)
        bitmask = recorded[torch.randint(len(recorded), (rows,), device="cpu")].to(logits.device)
    elif masks == "random":
        bitmask = torch.randint(-(2**31), 2**31, (rows, words), dtype=torch.int32)
    else:
        raise ValueError(f"masks is {masks!r} but must be 'json' or 'random'")
    if not finite:
        logits[:, ::3], logits[:, 1::3] = math.nan, math.inf
    if flat:
        logits, bitmask = logits[0], bitmask[0]
    indices = torch.randperm(rows, dtype=torch.int32)[: rows // 2] if picked else None
    return {"logits": logits, "bitmask": bitmask, "vocab_size": vocab, "indices": indices}


def nbytes(logits: Tensor, bitmask: Tensor, vocab_size: int, indices: Tensor | None) -> int:
    """The mask is read and the banned logits are written. Allowed logits need not be touched."""
    marks = torch.zeros_like(logits)
    reference.apply_bitmask(marks, bitmask, vocab_size, indices)
    return (bitmask if indices is None else bitmask[indices]).nbytes + int(marks.count_nonzero()) * logits.itemsize


apply_bitmask = op(
    inputs=inputs,
    writes=["logits"],
    cases=grid(dtype=[torch.float32, torch.bfloat16], rows=[1, 8, 64, 512]),
    checks=[
        {"rows": 0, "vocab": 40},
        {"rows": 1, "vocab": 128, "masks": "random", "flat": True},
        {"rows": 2, "vocab": 50, "masks": "random", "padding": 20, "dtype": torch.float16},
        {"rows": 5, "vocab": 8200, "masks": "random", "padding": 8, "picked": True, "finite": False},
        {"rows": 3, "vocab": 8208, "dtype": torch.bfloat16},
        {"rows": 2, "vocab": 50257},
    ],
    rtol=0,
    atol=0,
    nbytes=nbytes,
    producer=language_model_head,
    contiguous="rows",
    table_case=public.table_case,
)(reference.apply_bitmask)


@apply_bitmask.impl
def auto(logits: Tensor, bitmask: Tensor, vocab_size: int, indices: Tensor | None) -> None:
    sk.apply_bitmask(logits, bitmask, vocab_size=vocab_size, indices=indices)


apply_bitmask.impl(
    triton_impl.apply_bitmask,
    name="triton",
    BLOCK=[512, 1024, 2048, 4096, 8192],
    num_warps=[2, 4, 8],
    SECTORS=[True, False],
    PDL=[True, False],
    where=lambda BLOCK, num_warps, SECTORS: (
        (4 if SECTORS else 2) <= BLOCK // (32 * num_warps) <= (32 if SECTORS else 16)
    ),
)
apply_bitmask.impl(
    cuda_impl.apply_bitmask,
    name="cuda",
    THREADS=[64, 128, 256, 512],
    PACKS=[1, 2, 4],
    BLEND=[True, False],
    STREAM=[False, True],
    PDL=[True, False],
    where=lambda BLEND, STREAM: BLEND or not STREAM,
)


def _require_unpadded(logits: Tensor, vocab_size: int) -> None:
    if vocab_size < logits.shape[-1]:
        raise Unsupported("it leaves the columns past the vocabulary unmasked")


@apply_bitmask.peer(requires="sgl_kernel")
def sgl_kernel(logits: Tensor, bitmask: Tensor, vocab_size: int, indices: Tensor | None) -> None:
    import sgl_kernel

    _require_unpadded(logits, vocab_size)
    sgl_kernel.apply_token_bitmask_inplace_cuda(logits, bitmask, indices)


@apply_bitmask.peer(name="sglang triton", requires="sglang.kernels.ops.grammar.bitmask_ops")
def sglang_triton(logits: Tensor, bitmask: Tensor, vocab_size: int, indices: Tensor | None) -> None:
    from sglang.kernels.ops.grammar.bitmask_ops import apply_token_bitmask_inplace_triton

    _require_unpadded(logits, vocab_size)
    apply_token_bitmask_inplace_triton(logits, bitmask, indices)


@apply_bitmask.peer(requires="xgrammar")
def xgrammar(logits: Tensor, bitmask: Tensor, vocab_size: int, indices: Tensor | None) -> None:
    import xgrammar

    _require_unpadded(logits, vocab_size)
    xgrammar.apply_token_bitmask_inplace(logits, bitmask, vocab_size=vocab_size, indices=indices)

"""`masked_argmax`: its cases, config spaces and peers, which mask in place and then call `torch.argmax`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.grammar import argmax
from serving_kernels.grammar.argmax import cuda_impl, reference, triton_impl
from serving_kernels.grammar.bitmask.reference import banned_tokens

from ..checking import assert_close
from ..declaring import Impl, grid, op
from . import apply_bitmask as masking
from ._producers import language_model_head


def inputs(
    rows: int, dtype: torch.dtype = torch.float32, vocab: int = 151936, masks: str = "json", values: str = "normal"
) -> dict[str, Any]:
    """`values` is "normal", "tied", "non-finite", or "padded", which puts large logits past the vocabulary."""
    if values not in ("normal", "tied", "non-finite", "padded"):
        raise ValueError(f"values is {values!r} but must be 'normal', 'tied', 'non-finite' or 'padded'")
    made = masking.inputs(rows, dtype, vocab, masks, padding=20 if values == "padded" else 0)
    logits, bitmask = made["logits"], made["bitmask"]
    logits[:, vocab:] = 99
    if values == "tied":
        logits.round_()
    elif values == "non-finite":
        logits[0::4], logits[1::4, 5::7], logits[2::4, 3::5], bitmask[3::4] = -math.inf, math.nan, math.inf, 0
    return {"logits": logits, "bitmask": bitmask, "vocab_size": vocab}


def eager(logits: Tensor, bitmask: Tensor, vocab_size: int) -> Tensor:
    """Ignores the case of a row that allows no token."""
    return logits[:, :vocab_size].masked_fill(banned_tokens(bitmask, vocab_size), -math.inf).argmax(1)


def nbytes(logits: Tensor, bitmask: Tensor, vocab_size: int) -> int:
    """The mask and the allowed logits are read."""
    return bitmask.nbytes + int((~banned_tokens(bitmask, vocab_size)).sum()) * logits.itemsize


def compare(got: dict[str, Tensor], expected: dict[str, Tensor], inputs: dict[str, Any]) -> None:
    """The token must be the same. Another token with an equal logit is wrong."""
    assert_close(got["result"], expected["result"])


masked_argmax = op(
    inputs=inputs,
    cases=grid(dtype=[torch.float32, torch.bfloat16], rows=[1, 8, 64, 512]),
    checks=[
        {"rows": 0, "vocab": 40},
        {"rows": 2, "vocab": 50, "masks": "random", "values": "padded", "dtype": torch.float16},
        {"rows": 4, "vocab": 8201, "masks": "random", "values": "non-finite"},
        {"rows": 3, "vocab": 16400, "values": "tied", "dtype": torch.bfloat16},
    ],
    compare=compare,
    nbytes=nbytes,
    eager=eager,
    producer=language_model_head,
    contiguous="rows",
    table_case=argmax.table_case,
)(reference.masked_argmax)


@masked_argmax.impl
def auto(logits: Tensor, bitmask: Tensor, vocab_size: int) -> Tensor:
    return sk.masked_argmax(logits, bitmask, vocab_size=vocab_size)


masked_argmax.impl(
    triton_impl.masked_argmax,
    name="triton",
    BLOCK=[1024, 4096, 8192],
    num_warps=[4, 8],
    PDL=[True, False],
    where=lambda BLOCK, num_warps: 8 <= BLOCK // (32 * num_warps) <= 32,
)
masked_argmax.impl(
    cuda_impl.masked_argmax, name="cuda", THREADS=[64, 128, 256, 512], PACKS=[1, 2, 4, 8], PDL=[True, False]
)


def _on_a_copy(peer: Callable[..., Tensor], logits: Tensor, **arguments: Any) -> Tensor:
    return peer(logits=logits.clone(), **arguments)


def _then_argmax(mask: Impl) -> None:
    @masked_argmax.peer(name=f"{mask.name} + argmax", requires=mask.requires, adapter=_on_a_copy)
    def peer(logits: Tensor, bitmask: Tensor, vocab_size: int) -> Tensor:
        mask.function(logits, bitmask, vocab_size, None)
        return logits.argmax(1)


for _mask in masking.apply_bitmask:
    if _mask.requires:
        _then_argmax(_mask)

"""A replacement for xgrammar's `apply_token_bitmask_inplace`."""

import warnings

import torch
from torch import Tensor

from ..grammar.bitmask import apply_bitmask
from ..runtime import arguments as check
from ._shared import Indices, usable_indices

__all__ = ["apply_token_bitmask_inplace"]

_OUR_BACKENDS = {
    "auto": "auto",
    "cpu": "reference",
    "cuda": "cuda",
    "triton": "triton",
    "torch_compile": "reference",
    "torch_native": "reference",
}


def apply_token_bitmask_inplace(
    logits: Tensor, bitmask: Tensor, *, vocab_size: int | None = None, indices: Indices = None, backend: str = "auto"
) -> None:
    """Set banned tokens' logits to -inf, in place. Columns past the vocabulary are left alone, and can be sampled."""
    if backend != "auto":
        check.one_of("backend", backend, tuple(_OUR_BACKENDS))
        if backend == "cpu" and logits.device.type != "cpu":
            raise ValueError(f"backend is 'cpu' but logits is on {logits.device}")
    # A warning would break torch.compile's graph.
    if vocab_size is None and 32 * bitmask.shape[-1] < logits.shape[-1] and not torch.compiler.is_compiling():
        warnings.warn(
            f"The bitmask covers only {32 * bitmask.shape[-1]} of {logits.shape[-1]} logits, and the others can still "
            "be sampled. Widen it, or pass vocab_size if that is meant.",
            stacklevel=2,
        )
    if indices is None and bitmask.shape[:-1] != logits.shape[:-1]:
        bitmask = _with_rows_of(logits, bitmask, backend)
    indices = usable_indices(indices, logits)
    apply_bitmask(logits, bitmask, vocab_size=vocab_size, indices=indices, tail="keep", backend=_OUR_BACKENDS[backend])


def _with_rows_of(logits: Tensor, bitmask: Tensor, backend: str) -> Tensor:
    """xgrammar's Triton kernel, its default on a GPU, ignores spare rows; its torch code broadcasts a single one."""
    rows, bitmask = logits.shape[:-1].numel(), torch.atleast_2d(bitmask)
    if backend == "triton" or (backend == "auto" and logits.is_cuda):
        return bitmask[:rows]
    if backend.startswith("torch") and bitmask.shape[0] == 1:
        return bitmask.expand(rows, -1)
    return bitmask

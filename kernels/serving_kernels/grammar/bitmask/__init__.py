"""Ban the tokens that a grammar does not allow next."""

from collections.abc import Sequence

import torch

from ... import _arguments as check
from ..._compiling import call_op
from ...runtime._backends import Backends, power_of_two
from ...runtime._replay import replayable
from ...runtime._table_format import Value
from ._arguments import checked

__all__ = ["apply_bitmask"]


def _case(
    logits: torch.Tensor, bitmask: torch.Tensor, vocab_size: int, indices: torch.Tensor | None
) -> dict[str, Value]:
    rows = logits.shape[:-1].numel() if indices is None else indices.shape[0]
    return {"itemsize": logits.itemsize, "width": logits.shape[-1], "rows": power_of_two(rows)}


_backends = Backends("apply_bitmask", __name__, untuned="cuda", case=_case)


def apply_bitmask(
    logits: torch.Tensor,
    bitmask: torch.Tensor,
    *,
    vocab_size: int | None = None,
    indices: Sequence[int] | torch.Tensor | None = None,
    tail: str = "mask",
    backend: str = "auto",
) -> None:
    """Set `logits` [rows, width] to -inf, in place, wherever `bitmask` [rows, words] has a 0 bit.

    The mask is xgrammar's: int32, with token v in bit v % 32 of word v // 32. A 1-D tensor is one row.
    `vocab_size` defaults to the columns that both tensors cover; later ones are banned, unless
    `tail="keep"`. `indices` limits the work to those rows of both tensors. In a tensor, an index that is
    out of range is skipped; a list is checked, but costs a copy to the device that a graph cannot capture.
    """
    if not torch.compiler.is_compiling():
        return _apply_bitmask(logits, bitmask, vocab_size, indices, tail, backend)
    if indices is not None and not isinstance(indices, torch.Tensor):
        rows = min(matrix.shape[0] for matrix in torch.atleast_2d(logits, bitmask))
        indices = _as_tensor(indices, rows, logits.device)
    call_op(torch.ops.serving_kernels.apply_bitmask, logits, bitmask, vocab_size, indices, tail, backend)


@replayable(writes="logits")
def _apply_bitmask(
    logits: torch.Tensor,
    bitmask: torch.Tensor,
    vocab_size: int | None,
    indices: Sequence[int] | torch.Tensor | None,
    tail: str,
    backend: str,
) -> None:
    logits, bitmask, vocab_size = checked(logits, bitmask, vocab_size)
    check.one_of("tail", tail, ("mask", "keep"))
    check.distinct_rows("logits", logits)

    if indices is not None:
        indices = _as_tensor(indices, min(logits.shape[0], bitmask.shape[0]), logits.device)
    elif logits.shape[0] != bitmask.shape[0]:
        raise ValueError(f"bitmask has {len(bitmask)} rows but logits has {len(logits)}; pass indices to pick rows")
    if tail == "keep":
        logits = logits[:, :vocab_size]
    check.mark_written(logits)
    _backends.run(backend, logits.device, logits, bitmask, vocab_size, indices)


def _as_tensor(indices: Sequence[int] | torch.Tensor, rows: int, device: torch.device) -> torch.Tensor:
    if isinstance(indices, torch.Tensor):
        check.tensor("indices", indices, check.INTEGERS, (1,), device)
        return indices
    if not isinstance(indices, Sequence):
        raise TypeError(f"indices is {type(indices).__name__} but must be a list or a tensor")
    bound = "a row of both logits and bitmask"
    picked = [check.integer(f"indices[{i}]", index, 0, rows - 1, bound) for i, index in enumerate(indices)]
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(picked, dtype=torch.int32, device=device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("indices is a list, but a CUDA graph can only capture a tensor on the GPU")
    # From pinned memory, so that the host does not wait for the stream.
    return torch.tensor(picked, dtype=torch.int32, device="cpu", pin_memory=True).to(device, non_blocking=True)

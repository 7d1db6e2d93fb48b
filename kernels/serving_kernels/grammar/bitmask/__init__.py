"""Ban the tokens that a grammar does not allow next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import arguments as check
from ...runtime.dispatch import Value, shipped_op
from ...runtime.sizes import next_power_of_2

# Column indices are 32-bit, and a block reaches a little past the end of its row.
_MAX_COLUMNS = 2**30


def table_case(logits: Tensor, bitmask: Tensor, vocab_size: int, indices: Tensor | None) -> dict[str, Value]:
    rows = logits.shape[:-1].numel() if indices is None else indices.shape[0]
    return {"itemsize": logits.itemsize, "width": logits.shape[-1], "rows": next_power_of_2(rows)}


def _when_traced(op: Callable[..., None], logits: Tensor, bitmask: Tensor, **rest: Any) -> None:
    """The `torch.ops` schema accepts indices only as a tensor, so a list is converted first."""
    if (indices := rest.get("indices")) is not None and not isinstance(indices, Tensor):
        rows = min(matrix.shape[0] for matrix in torch.atleast_2d(logits, bitmask))
        rest["indices"] = _index_tensor(indices, rows, logits.device, pinned=False)
    op(logits=logits, bitmask=bitmask, **rest)


@shipped_op(table_case=table_case, untuned="cuda", writes="logits", when_traced=_when_traced)
def apply_bitmask(
    logits: Tensor,
    bitmask: Tensor,
    *,
    vocab_size: int | None = None,
    indices: Sequence[int] | Tensor | None = None,
    tail: str = "mask",
    backend: str = "auto",
) -> None:
    """Set `logits` [rows, width] to -inf, in place, wherever `bitmask` [rows, words] has a 0 bit.

    The mask is xgrammar's: int32, with token v in bit v % 32 of word v // 32. A 1-D tensor is one row.
    `vocab_size` defaults to the columns that both tensors cover; later columns are banned, unless
    `tail="keep"`. `indices` limits the work to those rows of both tensors. In a tensor, an index that is
    out of range is skipped; a list is checked, but costs a copy to the device that a graph cannot capture.
    """
    logits, bitmask, vocab_size = checked_matrices(logits, bitmask, vocab_size)
    check.one_of("tail", tail, ("mask", "keep"))
    check.distinct_rows("logits", logits)

    if indices is not None:
        indices = _index_tensor(indices, min(logits.shape[0], bitmask.shape[0]), logits.device, pinned=logits.is_cuda)
    elif logits.shape[0] != bitmask.shape[0]:
        raise ValueError(f"bitmask has {len(bitmask)} rows but logits has {len(logits)}; pass indices to select rows")
    if tail == "keep":
        logits = logits[:, :vocab_size]
    apply_bitmask.backends.run(backend, logits, bitmask, vocab_size, indices)


def checked_matrices(logits: Any, bitmask: Any, vocab_size: Any) -> tuple[Tensor, Tensor, int]:
    """Check the logits and the mask, and return both as 2-D tensors together with the vocabulary size."""
    check.tensor("logits", logits, check.FLOATS, (1, 2))
    check.tensor("bitmask", bitmask, (torch.int32,), (1, 2))
    logits, bitmask = (rows if rows.dim() == 2 else rows[None] for rows in (logits, bitmask))
    if logits.shape[1] > _MAX_COLUMNS:
        raise ValueError(f"logits has {logits.shape[1]} columns but must have at most {_MAX_COLUMNS}")
    covered = min(logits.shape[1], 32 * bitmask.shape[1])
    if vocab_size is None:
        return logits, bitmask, covered
    bound = "the columns that logits and bitmask both cover"
    return logits, bitmask, check.integer("vocab_size", vocab_size, 0, covered, bound)


def _index_tensor(indices: Sequence[int] | Tensor, rows: int, device: torch.device, pinned: bool) -> Tensor:
    if isinstance(indices, Tensor):
        check.tensor("indices", indices, check.INTEGERS, (1,))
        return indices
    if not isinstance(indices, Sequence):
        raise TypeError(f"indices is {type(indices).__name__} but must be a list or a tensor")
    bound = "a row of both logits and bitmask"
    selected = [check.integer(f"indices[{i}]", index, 0, rows - 1, bound) for i, index in enumerate(indices)]
    if not pinned:
        return torch.tensor(selected, dtype=torch.int32, device=device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("indices is a list, but a CUDA graph can only capture a tensor on the GPU")
    # The copy is from pinned memory, so that the host does not wait for the stream.
    return torch.tensor(selected, dtype=torch.int32, device="cpu", pin_memory=True).to(device, non_blocking=True)

"""Accept another choice of indices from a top-k, where the scores tie or nearly do."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A few steps of fp32.
_NEAR = 1e-6


class TopKCalls(TorchFunctionMode):
    """Notes the scores behind each `torch.topk` that a reference makes. torch promises no winner among equals."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            given = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            self._calls.append((given["input"].clone(), given.get("dim", -1), result[1].clone()))
        return result

    def as_good(self, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Which of `got` are distinct indices that score as `expected` do. None are, unless those came from a top-k."""
        for scores, dim, indices in self._calls:
            if indices.shape == expected.shape and torch.equal(indices, expected.long()):
                picks = got.long().clamp(0, scores.shape[dim] - 1)
                ours, theirs = scores.gather(dim, picks).double(), scores.gather(dim, indices).double()
                uses = torch.zeros_like(scores, dtype=torch.long).scatter_add_(dim, picks, torch.ones_like(picks))
                is_near = torch.isclose(
                    ours, theirs, rtol=_NEAR if scores.is_floating_point() else 0, atol=0, equal_nan=True
                )
                return is_near & (picks == got) & (uses.gather(dim, picks) == 1)
        return torch.zeros_like(got, dtype=torch.bool)

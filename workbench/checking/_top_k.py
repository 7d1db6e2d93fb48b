"""Accept different indices from a top-k if their scores tie, or nearly tie, with those of the reference's indices."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TIE_RTOL = 1e-6  # a few fp32 ulps


class TopKCalls(TorchFunctionMode):
    """Records the scores of each `torch.topk` call in a reference. torch does not specify how it breaks ties."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk):
            given = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            self._calls.append((given["input"].clone(), given.get("dim", -1), result[1].clone()))
        return result

    def equivalent(self, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Mark the indices in `got` that are distinct and score like `expected`. None are, unless a top-k gave that."""
        for scores, dim, indices in self._calls:
            if indices.shape == expected.shape and torch.equal(indices, expected.long()):
                chosen = got.long().clamp(0, scores.shape[dim] - 1)
                ours, theirs = scores.gather(dim, chosen).double(), scores.gather(dim, indices).double()
                uses = torch.zeros_like(scores, dtype=torch.long).scatter_add_(dim, chosen, torch.ones_like(chosen))
                rtol = _TIE_RTOL if scores.is_floating_point() else 0
                is_near = torch.isclose(ours, theirs, rtol=rtol, atol=0, equal_nan=True)
                return is_near & (chosen == got) & (uses.gather(dim, chosen) == 1)
        return torch.zeros_like(got, dtype=torch.bool)

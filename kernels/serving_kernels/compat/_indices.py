"""The row indices that go with a token bitmask."""

import torch

Indices = list[int] | torch.Tensor | None


def reachable(indices: Indices, logits: torch.Tensor) -> Indices:
    """Engines take a tensor on any device. As a list it is copied from pinned memory, so the host does not wait."""
    if isinstance(indices, torch.Tensor) and indices.device != logits.device:
        return indices.tolist()
    return indices

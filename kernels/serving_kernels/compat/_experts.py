"""What the engines' `fused_experts` calls share."""

from collections.abc import Sequence
from typing import Any

from ..moe.experts import SCALE_BLOCK


def refuse(**options: Any) -> None:
    """Raise if any of an engine's options that our kernels lack is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is set, but fused_experts does not support it")


def require_block_scales(block_shape: Sequence[int] | None) -> None:
    if list(block_shape or ()) != (needed := [SCALE_BLOCK, SCALE_BLOCK]):
        raise NotImplementedError(f"block_shape is {block_shape}, but fp8 weights are supported only with {needed}")

"""Argument checks and conversions that the engines' modules share."""

from typing import TypeVar

import torch
from torch import Tensor

from ..moe.align import Alignment
from ..runtime import arguments as check
from ..runtime.sizes import cdiv

Indices = list[int] | Tensor | None
_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def check_same_tokens(hidden_states: Tensor, gating_output: Tensor) -> None:
    tokens, rows = hidden_states.shape[0], gating_output.shape[0]
    if tokens != rows:
        raise ValueError(f"hidden_states has {tokens} rows but gating_output has {rows}")


def unit_stride(value: _MaybeTensor) -> _MaybeTensor:
    """Make the last dimension contiguous, for functions that accept any strides, such as a transposed product's."""
    if isinstance(value, Tensor) and value.dim() and value.stride(-1) != 1:
        return value.contiguous()
    return value


def check_shape(name: str, value: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Check a tensor that only torch operations use, since they would silently broadcast a wrong shape."""
    check.shape(name, value, shape)
    check.on_device(name, value, device)


def biased_logits(logits: Tensor, softcap: float, name: str, bias: Tensor) -> Tensor:
    """SGLang adds a softmax's bias to the capped logits, so unlike `topk_route`'s it changes the weights."""
    check.tensor("logits", logits, check.FLOATS, (2,))
    check_shape(name, bias, (logits.shape[1],), logits.device)
    # An fp32 bias makes the sum fp32, with no launch to widen the logits.
    if not softcap:
        return logits + bias.float()
    return torch.add(bias.float(), torch.tanh(logits.float() / softcap), alpha=softcap)


def usable_indices(indices: Indices, logits: Tensor) -> Indices:
    """Engines accept indices on any device. Those on another become a list, which is uploaded without a host sync."""
    if isinstance(indices, Tensor) and indices.device != logits.device:
        return indices.tolist()
    return indices


def resize_alignment(alignment: Alignment, length: int, block_size: int, filler: int) -> tuple[Tensor, Tensor]:
    """Cut or pad an alignment to `length` slots and their blocks' experts. Engines size their grids by the lengths."""
    slots, experts, _ = alignment
    blocks = cdiv(length, block_size)
    if slots.shape[0] == length:
        return slots, experts
    if slots.shape[0] > length:
        return slots[:length], experts[:blocks]
    # Padding each of the two would take four launches. This takes one for both fillers, and one for the cat.
    fillers = torch.arange(filler, -2, -filler - 1, dtype=torch.int32, device=slots.device)
    start = cdiv(length, 4) * 4  # the experts stay aligned to 16 bytes, on which Triton specialises its kernels
    joined = torch.cat(
        [slots, fillers[0].expand(start - slots.shape[0]), experts, fillers[1].expand(blocks - experts.shape[0])]
    )
    return joined[:length], joined[start:]

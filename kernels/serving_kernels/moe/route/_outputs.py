"""Check and use the output tensors that a caller passes to `topk_route` as `out`."""

from typing import Any

import torch

from ...runtime import arguments as check
from ...runtime.overlap import byte_range, intersects
from ..postprocess import PostProcess, Routing, empty_routing

# Weights, ids and optionally logical ids.
Buffers = tuple[torch.Tensor, ...]


def checked_buffers(out: Any, logits: torch.Tensor, top_k: int, post: PostProcess) -> Buffers:
    if not isinstance(out, tuple) or len(out) not in (2, 3):
        found = f"has {len(out)} items" if isinstance(out, tuple) else f"is {type(out).__name__}"
        raise TypeError(f"out {found} but must be the tuple (weights, ids), or (weights, ids, logical_ids)")
    columns = top_k + post.shared_experts
    kinds = (torch.float32, columns), (torch.int32, columns), (torch.int32, top_k)
    for position, (tensor, (dtype, width)) in enumerate(zip(out, kinds, strict=False)):
        check.tensor(f"out[{position}]", tensor, (dtype,), (2,), logits.device)
        if tensor.shape != (logits.shape[0], width):
            raise ValueError(f"out[{position}] has shape {list(tensor.shape)} but must have {[len(logits), width]}")
        if not tensor.is_contiguous():
            raise ValueError(f"out[{position}] has strides {list(tensor.stride())} but must be contiguous")
    return out


def check_writable(out: Buffers, logits: torch.Tensor, bias: torch.Tensor | None, post: PostProcess) -> None:
    inputs = {"logits": logits, "bias": bias} | {f"post.{name}": value for name, value in vars(post).items()}
    ranges = {name: byte_range(value) for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    for position, tensor in enumerate(out):
        own = byte_range(tensor)
        for name, other in ranges.items():
            if intersects(own, other):
                raise ValueError(f"out[{position}] overlaps {name}")
        ranges[f"out[{position}]"] = own


def output_routing(buffers: Buffers | None, logits: torch.Tensor, top_k: int, post: PostProcess) -> Routing:
    """The tensors that receive the results: those in `buffers`, and newly allocated ones for the rest."""
    if buffers is None:
        return empty_routing(logits, top_k, post)
    if len(buffers) == 2:
        return Routing(*buffers, logits.new_empty((logits.shape[0], top_k), dtype=torch.int32))
    return Routing(*buffers)


def copy_routing(buffers: Buffers, routing: Routing) -> Routing:
    copies = [buffer.copy_(result) for buffer, result in zip(buffers, routing, strict=False)]
    return Routing(*copies, *routing[len(buffers) :])

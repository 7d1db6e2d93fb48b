"""The kernels that write the built-in ops' inputs in a model, which the ops are timed behind.

A product here has the real output but a short inner dimension. A full-size one takes up to a hundred times as long as
the op, and its noise would drown the op's time. The router's inputs and outputs keep their values, on which the time of
routing and sorting depends, and so do the logits that are sampled from. The other producers write random values.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import serving_kernels as sk
from serving_kernels.moe.route import Rule, triton_impl
from serving_kernels.tooling import MAX_EXPERTS

# The operands from which each tensor is written. They live as long as it does, since a graph may point to them.
_operands = WeakTensorKeyDictionary()


@functools.lru_cache(maxsize=2)
def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def _random_product(out: Tensor, depth: int) -> None:
    rows = out.view(-1, out.shape[-1]) if out.is_contiguous() else out
    if out not in _operands:
        shapes = (*rows.shape[:-1], depth), (out.shape[-1], depth)
        _operands[out] = [_random(shape, out.dtype, out.device) for shape in shapes]
    activations, weight = _operands[out]
    torch.matmul(activations, weight.T, out=rows)


def down_product(x: Tensor, **_: Any) -> None:
    """The experts' second product, with the inner dimension of DeepSeek-V3 on eight ranks."""
    _random_product(x, 256)


def language_model_head(logits: Tensor, **_: Any) -> None:
    """The model's last product or, for fp32 logits, the conversion that follows it."""
    if logits.dtype == torch.float32:
        if logits not in _operands:
            _operands[logits] = _random(tuple(logits.shape), torch.bfloat16, logits.device)
        logits.copy_(_operands[logits])
    else:
        _random_product(logits, 64)


def same_logits(logits: Tensor, **_: Any) -> None:
    """Like the conversion after the model's last product, but the logits keep their values, to bf16's precision."""
    if logits not in _operands:
        _operands[logits] = logits.to(torch.bfloat16 if logits.dtype == torch.float32 else logits.dtype, copy=True)
    torch.mul(_operands[logits], 1, out=logits)  # a copy within one dtype would not be a kernel


def _write_again(tensor: Tensor, dtype: torch.dtype) -> None:
    """Store the values that `tensor` first had, viewed as `dtype`."""
    out = tensor.view(dtype)
    if tensor not in _operands:
        _operands[tensor] = out.clone()
    torch.mul(_operands[tensor], 1, out=out)  # `copy_` would be a memcpy node in a graph, and not a kernel


def normalization(hidden: Tensor, **_: Any) -> None:
    """A copy, which stands for the norm before an MoE layer. It keeps the values, and with them the routing."""
    _write_again(hidden, hidden.dtype)


def arrival(values: Tensor, **_: Any) -> None:
    """A copy of the bytes, which stands for the all-to-all that brings tokens from other ranks."""
    _write_again(values, torch.uint8)


def gate_product(logits: Tensor, **_: Any) -> None:
    """A 16-bit product that gives the logits exactly: they are split into bf16 parts, which it adds up."""
    is_wide = logits.dtype == torch.float32
    if logits not in _operands:
        parts, rest = [], logits
        for _part in range(3 if is_wide else 1):
            parts.append(rest.to(torch.bfloat16 if is_wide else logits.dtype))
            rest = rest - parts[-1]
        identity = torch.eye(logits.shape[1], dtype=parts[0].dtype, device=logits.device)
        _operands[logits] = torch.cat(parts, 1), identity.repeat(1, len(parts))
    hidden, weight = _operands[logits]
    torch.mm(hidden, weight.T, **({"out_dtype": torch.float32} if is_wide else {}), out=logits)


def router(ids: Tensor, num_experts: int | None = None, weights: Tensor | None = None, **_: Any) -> None:
    """Our Triton router, on logits that give these ids. Ids that no router gives, such as -1, are copied instead."""
    if ids not in _operands:
        _operands[ids] = _router_operands(ids, num_experts)
    logits, spare_weights, copy = _operands[ids]
    if logits is None:
        ids.copy_(copy)
    else:
        is_usable = weights is not None and weights.dtype == torch.float32 and weights.is_contiguous()
        out = weights if weights is not None and is_usable else spare_weights, ids, copy
        triton_impl.topk_route(logits, None, Rule(ids.shape[1]), sk.PostProcess(), out, PDL=False)


def _router_operands(ids: Tensor, experts: int | None) -> tuple[Tensor | None, Tensor | None, Tensor]:
    if ids.dtype != torch.int32 or not ids.is_contiguous() or not ids.numel() or ids.shape[1] > 32:
        return None, None, ids.clone()
    experts = experts or triton.next_power_of_2(int(ids.max()) + 1)
    is_repeated = (ids.sort().values.diff() == 0).any()
    if is_repeated or ids.min() < 0 or ids.max() >= experts or experts > MAX_EXPERTS:
        return None, None, ids.clone()
    ranks = torch.linspace(2, 1, ids.shape[1], dtype=torch.float32, device=ids.device).expand(ids.shape)
    logits = ranks.new_zeros(len(ids), experts).scatter_(1, ids.long(), ranks)
    return logits, torch.empty_like(ids, dtype=torch.float32), ids.clone()

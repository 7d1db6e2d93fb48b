"""The specification of `fused_experts`. It reads each expert's number of slots, so on a GPU it waits for them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fused_reduce.reference import fused_reduce
from ._packed_layout import unpack_matrix
from ._types import FP8, FP8_MAX, GPT_OSS_ALPHA, GPT_OSS_LIMIT, MIN_AMAX, SCALE_BLOCK, Experts


def fused_experts(
    hidden: Tensor, experts: Experts, weights: Tensor, ids: Tensor, shared: Tensor | None, out: Tensor
) -> None:
    # Absent slots are sorted to the end, where they get no row.
    keys, order = torch.where((ids >= 0) & (ids < experts.num_experts), ids, experts.num_experts).flatten().sort()
    counts = keys.bincount(minlength=experts.num_experts)[: experts.num_experts].tolist()
    x = hidden[order[: sum(counts)] // ids.shape[1]]

    both = _product(x, counts, experts, "gate_up")
    gate, up = (both[:, 0::2], both[:, 1::2]) if experts.interleaved else both.chunk(2, 1)
    middle = activate(gate, up, experts.activation).to(hidden.dtype)
    slots = _product(middle, counts, experts, "down").to(hidden.dtype)
    fused_reduce(slots, out, 1.0, weights, None, order.argsort().view(ids.shape), shared)


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "gpt_oss":
        gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
        return gate * (GPT_OSS_ALPHA * gate).sigmoid() * (up + 1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def _product(x: Tensor, counts: list[int], experts: Experts, name: str) -> Tensor:
    """Multiply each expert's rows of `x`, which are consecutive, by its matrix `name`."""
    weight, scale, zero, bias = (getattr(experts, name + suffix) for suffix in ("", "_scale", "_zero", "_bias"))
    dtype, x = x.dtype, x.to(torch.promote_types(x.dtype, torch.float32))
    # The scales, and not the dtype, tell of fp8: a check also runs this on copies in float64.
    if scale is not None and not experts.packing:
        x = dequantize(*quantize(x))
    results = [x.new_empty(0, weight.shape[1])]
    for expert, rows in enumerate(x.split(counts)):
        if not len(rows):
            continue
        if experts.packing:
            stored = weight[expert], scale[expert], None if zero is None else zero[expert]
            matrix = unpack_matrix(*stored, experts.packing, experts.group_size).to(dtype).to(x.dtype)
        else:
            matrix = weight[expert].to(x.dtype)
            if scale is not None:
                factors = scale[expert].repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
                matrix = matrix * factors[: matrix.shape[0], : matrix.shape[1]]
        results.append(rows @ matrix.T if bias is None else rows @ matrix.T + bias[expert])
    return torch.cat(results)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` [rows, columns] in fp8, and the scale of each row's each block of columns."""
    blocks = F.pad(x, (0, -x.shape[1] % SCALE_BLOCK)).unflatten(1, (-1, SCALE_BLOCK))
    scale = blocks.abs().amax(2, keepdim=True).clamp(min=MIN_AMAX) * (1 / FP8_MAX)
    return (blocks * scale.reciprocal()).flatten(1)[:, : x.shape[1]].to(FP8), scale[:, :, 0]


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.to(scales.dtype) * scales.repeat_interleave(SCALE_BLOCK, 1)[:, : values.shape[1]]

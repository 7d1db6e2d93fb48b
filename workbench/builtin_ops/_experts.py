"""What the declarations of `fused_experts` and `moe_layer` share: random experts, their costs, and two peers."""

import functools
import importlib
import math
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe.experts import FP8, GROUP_SIZES, PACKED_FORMATS, SCALE_BLOCK
from serving_kernels.moe.experts.reference import activate
from serving_kernels.tooling import arguments as check
from serving_kernels.tooling import cdiv

from ..common import tensors_in
from ..declaring import Unsupported

_SGLANG_PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"
SGLANG_EXPERTS = f"{_SGLANG_PACKAGE}.fused_moe"
_HOPPERS = ("NVIDIA H200", "NVIDIA H100 80GB HBM3")


def random_experts(
    count: int,
    hidden: int,
    intermediate: int,
    format: str,
    dtype: torch.dtype,
    activation: str = "silu",
    group_size: int = 128,
    zero_points: bool = False,
) -> sk.Experts:
    """With the activation "gpt_oss" there are biases, and the rows are interleaved unless they have 4 bits.

    `group_size` and `zero_points` apply to the format "int4", whose scales have the type `dtype`.
    """
    check.one_of("format", format, ("16-bit", "fp8", *PACKED_FORMATS))
    is_gpt_oss = activation == "gpt_oss"
    fields: dict[str, Any] = {"interleaved": is_gpt_oss}
    if format == "mxfp4":
        fields = {"packing": format, "group_size": (group_size := 32)}
    elif format == "int4":
        check.one_of("group_size", group_size, GROUP_SIZES)
        fields = {"packing": "int4_fp16" if dtype == torch.float16 else "int4_bf16", "group_size": group_size}
    for name, rows, columns in (("gate_up", 2 * intermediate, hidden), ("down", hidden, intermediate)):
        # Each product keeps the size of its input. gpt-oss's first is larger, so that some values reach its limit.
        size = (4 if is_gpt_oss and name == "gate_up" else 1) * columns**-0.5
        if format in PACKED_FORMATS:
            groups = columns // group_size
            fields[name] = _random_words(count, rows, columns // 8)
            fields[f"{name}_scale"] = _random_scale_words(count, groups, rows, size, format, dtype)
            if zero_points and format == "int4":
                fields[f"{name}_zero"] = _random_words(count, cdiv(groups, 8), rows)
        elif format == "fp8":
            values = torch.randn(count, rows, columns, dtype=dtype)
            scales = 0.5 + torch.rand(count, cdiv(rows, SCALE_BLOCK), cdiv(columns, SCALE_BLOCK))
            fields |= {name: values.mul_(64).clamp_(-448, 448).to(FP8), f"{name}_scale": scales * size / 64}
        else:
            fields[name] = torch.randn(count, rows, columns, dtype=dtype).mul_(size)
        if is_gpt_oss:
            fields[f"{name}_bias"] = torch.randn(count, rows, dtype=dtype)
    return sk.Experts(**fields, activation=activation)


def _random_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _random_scale_words(count: int, groups: int, rows: int, size: float, format: str, dtype: torch.dtype) -> Tensor:
    """Scales that give random codes a deviation of about `size`. Unscaled, it is about 3 in MXFP4 and 5 in int4."""
    if format == "mxfp4":
        exponent = 127 + round(math.log2(size / 3))
        scales = torch.randint(exponent - 1, exponent + 2, (count, cdiv(groups, 4), rows, 4), dtype=torch.uint8)
    else:
        scales = ((0.5 + torch.rand(count, cdiv(groups, 2), rows, 2)) * size / 5).to(dtype)
    return scales.view(torch.int32)[..., 0]


def _present(experts: sk.Experts, ids: Tensor) -> Tensor:
    return ids[(ids >= 0) & (ids < experts.num_experts)]


def experts_bytes(hidden: Tensor, experts: sk.Experts, ids: Tensor, shared: Tensor | None, **_: Any) -> int:
    """The tokens and each expert that has one are read once, and the result is written."""
    per_expert = sum(tensor[0].nbytes for tensor in tensors_in(experts).values())
    return len(_present(experts, ids).unique()) * per_expert + hidden.nbytes * (2 if shared is None else 3)


def experts_flops(experts: sk.Experts, ids: Tensor, **_: Any) -> int:
    return 6 * len(_present(experts, ids)) * experts.hidden_size * experts.intermediate_size


def grouped_experts(
    hidden: Tensor, experts: sk.Experts, weights: Tensor, ids: Tensor, shared: Tensor | None, out: Tensor
) -> None:
    """The layer from torch's grouped product. Unlike the reference, it does not wait for the GPU."""
    is_plain = experts.gate_up_bias is None and experts.down_bias is None and not experts.interleaved
    if experts.gate_up.dtype != torch.bfloat16 or not is_plain or experts.hidden_size % 8 or experts.down.shape[2] % 8:
        raise Unsupported("torch's grouped product takes bf16 in multiples of 8, with no bias")
    present = (ids >= 0) & (ids < experts.num_experts)
    keys, order = torch.where(present, ids, experts.num_experts).flatten().sort()
    limits = torch.arange(experts.num_experts, dtype=keys.dtype, device=ids.device)
    ends = torch.searchsorted(keys, limits, right=True, out_int32=True)
    gate, up = F.grouped_mm(hidden[order // ids.shape[1]], experts.gate_up.mT, offs=ends).chunk(2, 1)
    rows = F.grouped_mm(activate(gate, up, experts.activation), experts.down.mT, offs=ends)
    slots = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, hidden.shape[1])
    total = torch.where(present[..., None], slots * weights[..., None], 0).sum(1)
    out.copy_(total if shared is None else total + shared)


def sglang_experts(hidden: Tensor, experts: sk.Experts, weights: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
    """SGLang's Triton layer, with the tuned tables that it ships."""
    is_plain = experts.gate_up_bias is None and experts.down_bias is None and not experts.interleaved
    if not is_plain or shared is not None or experts.activation != "silu":
        raise Unsupported("it is timed with SiLU alone, and no bias or shared expert")
    if experts.packing is not None:
        raise Unsupported("it is timed with 16-bit and fp8 weights alone")
    is_fp8, tables = experts.gate_up_scale is not None, _sglang_tables()
    device = _device_with_table(experts.num_experts, experts.intermediate_size, is_fp8)
    with mock.patch.object(tables, "get_device_name", functools.partial(str, device)):
        return importlib.import_module(SGLANG_EXPERTS).fused_experts_impl(
            hidden, experts.gate_up, experts.down, weights, ids, filter_expert=False, use_fp8_w8a8=is_fp8,
            w1_scale=experts.gate_up_scale, w2_scale=experts.down_scale,
            block_shape=[SCALE_BLOCK] * 2 if is_fp8 else None,
        )  # fmt: skip


def _sglang_tables() -> Any:
    return importlib.import_module(f"{_SGLANG_PACKAGE}.fused_moe_triton_config")


@functools.cache
def _device_with_table(experts: int, intermediate: int, is_fp8: bool) -> str:
    """SGLang tunes some shapes on only one Hopper GPU. That table is a fairer rival on the other than its defaults."""
    own, folder = torch.cuda.get_device_name(), Path(_sglang_tables().__file__).parent / "configs"
    suffix = f",dtype=fp8_w8a8,block_shape={[SCALE_BLOCK] * 2}" if is_fp8 else ""
    names = {path.stem for path in folder.rglob("*.json")}
    for device in (own, *(_HOPPERS if torch.cuda.get_device_capability() == (9, 0) else ())):
        if f"E={experts},N={intermediate},device_name={device.replace(' ', '_')}{suffix}" in names:
            return device
    return own


def into_out(peer: Any, **arguments: Any) -> None:
    """The adapter of a peer that returns a new tensor."""
    arguments["out"].copy_(peer(**arguments))

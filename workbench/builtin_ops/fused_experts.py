"""`fused_experts`: its cases, config space and peers."""

import math
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe import experts as public
from serving_kernels.moe.experts import reference, triton_impl

from ..declaring import grid, op
from ._experts import (
    SGLANG_EXPERTS,
    experts_bytes,
    experts_flops,
    grouped_experts,
    into_out,
    random_experts,
    sglang_experts,
)
from ._moe import routed_ids
from ._producers import router


def inputs(
    tokens: int,
    format: str = "16-bit",
    experts: int = 128,
    hidden: int = 2048,
    intermediate: int = 768,
    top_k: int = 8,
    dtype: torch.dtype = torch.bfloat16,
    activation: str = "silu",
    routing: str = "even",
    shared: bool = False,
    group_size: int = 128,
    zero_points: bool = False,
) -> dict[str, Any]:
    """The defaults are Qwen3-30B-A3B's. The weight of a slot with an invalid id is NaN.

    `format` is "16-bit", "fp8", "int4" or "mxfp4". `group_size` and `zero_points` apply to "int4".
    """
    ids = routed_ids(tokens, experts, top_k, routing)
    return {
        "hidden": torch.randn(tokens, hidden, dtype=dtype),
        "experts": random_experts(experts, hidden, intermediate, format, dtype, activation, group_size, zero_points),
        "weights": torch.rand(tokens, top_k).masked_fill((ids < 0) | (ids >= experts), math.nan),
        "ids": ids,
        "shared": torch.randn(tokens, hidden, dtype=dtype) if shared else None,
        "out": torch.empty(tokens, hidden, dtype=dtype),
    }


def _router(experts: sk.Experts, weights: Tensor, ids: Tensor, **_: Any) -> None:
    router(ids, experts.num_experts, weights)


_SIZES = [1, 16, 64, 256, 4096]
_SMALL = {"experts": 3, "top_k": 2, "hidden": 40, "intermediate": 24}
_SMALL_PACKED = _SMALL | {"hidden": 96, "intermediate": 32}
_GPT_OSS_20B: dict[str, Any] = {
    "experts": 32,
    "top_k": 4,
    "hidden": 2880,
    "intermediate": 2880,
    "activation": "gpt_oss",
}

fused_experts = op(
    inputs=inputs,
    writes=["out"],
    cases=grid(format=["16-bit", "fp8"], tokens=_SIZES)
    + grid(format="fp8", experts=256, hidden=7168, intermediate=256, tokens=_SIZES)  # DeepSeek-V3 on eight ranks
    + grid(format="int4", tokens=_SIZES)
    + grid(format="mxfp4", **_GPT_OSS_20B, tokens=_SIZES),
    checks=[
        _SMALL | {"tokens": 0},
        _SMALL | {"tokens": 3, "routing": "invalid", "activation": "gpt_oss", "shared": True},
        _SMALL | {"tokens": 9, "routing": "one expert", "activation": "gelu", "dtype": torch.float16},
        _SMALL_PACKED | {"tokens": 1, "format": "int4", "group_size": 32, "zero_points": True},
        _SMALL_PACKED | {"tokens": 2, "format": "mxfp4", "activation": "gpt_oss", "routing": "invalid"},
        _SMALL | {"tokens": 1, "format": "fp8", "hidden": 130, "intermediate": 67, "activation": "gelu_tanh"},
    ],
    nbytes=experts_bytes,
    flops=experts_flops,
    eager=grouped_experts,
    producer=_router,
    contiguous="rows",
    table_case=public.table_case,
)(reference.fused_experts)


@fused_experts.impl
def auto(hidden: Tensor, **arguments: Any) -> None:
    sk.fused_experts(hidden, **arguments)


def _tiles(product: str, *sizes: tuple[int, int]) -> list[dict[str, int]]:
    return [{f"{product}_N": outputs, f"{product}_WARPS": warps} for outputs, warps in sizes]


def _configs() -> list[dict[str, Any]]:
    """The combinations that suit a few tokens, a batch that is limited by memory, and one limited by arithmetic."""
    fixed = {"BLOCK_M": 16, "BLOCK_K": 64, "TALL": True, "SORT": True, "SPLIT_K": 1, "INLINE_QUANT": False}
    narrow, wide = _tiles("UP", (32, 4), (64, 4)), _tiles("UP", (64, 4), (128, 4), (128, 8))
    regimes = [
        (grid(SORT=False, SPLIT_K=[1, 2, 4, 8], BLOCK_K=[64, 128], INLINE_QUANT=[False, True]), narrow),
        (grid(BLOCK_M=[16, 32, 64], SPLIT_K=[1, 2], BLOCK_K=[64, 128]), wide),
        (grid(BLOCK_M=[16, 32], BLOCK_K=256) + grid(SORT=False, SPLIT_K=[1, 2, 4], BLOCK_K=256), _tiles("UP", (64, 4))),
        (grid(BLOCK_M=128, TALL=[True, False]) + grid(BLOCK_M=64, TALL=False), wide),
    ]
    downs = _tiles("DOWN", (64, 4), (128, 4), (128, 8), (256, 8))
    return [fixed | each | up | down for listed, ups in regimes for each in listed for up in ups for down in downs]


def _fits(config: dict[str, Any], product: str, matrices: int, format: str) -> bool:
    """Whether a product's tiles fit in an H100's shared memory, and its sums in the registers."""
    rows, outputs = config["BLOCK_M"], config[f"{product}_N"]
    is_fp8, is_packed = format == "fp8", format in public.PACKED_FORMATS
    weight_rows = matrices * outputs * (3 / 8 if is_packed else 1)  # with the scales, a weight takes up to 6 bits
    staged = config[f"{product}_STAGES"] * (rows + weight_rows) * (128 if is_fp8 else 2 * config["BLOCK_K"])
    # fp8 needs one more accumulator, for a step's sum before it is scaled.
    sums = (matrices + is_fp8) * rows * outputs // (32 * config[f"{product}_WARPS"])
    # 4-bit weights are dequantised in registers, two to each.
    operands = is_packed * outputs * config["BLOCK_K"] // (64 * config[f"{product}_WARPS"])
    return staged <= 200 * 1024 and sums + operands <= 192


def _worth_trying(tokens: int, format: str, experts: int, top_k: int, **config: Any) -> bool:
    is_fp8, per_expert = format == "fp8", tokens * top_k / experts
    has_no_effect = config["BLOCK_K"] != 64 if is_fp8 else config["INLINE_QUANT"]
    sorts_if_it_should = tokens > 1 if config["SORT"] else tokens <= 4
    suits_the_load = min(per_expert, 64) <= config["BLOCK_M"] <= max(16, 4 * per_expert)
    # Only the left operand can stay in registers, and only 4-bit rows are short enough to need the longest step.
    suits_the_format = config["TALL"] if format in public.PACKED_FORMATS else config["BLOCK_K"] < 256
    return (
        not has_no_effect and suits_the_format and sorts_if_it_should and suits_the_load
        and (config["SPLIT_K"] == 1 or per_expert <= 2)
        and _fits(config, "UP", 2, format) and _fits(config, "DOWN", 1, format)
    )  # fmt: skip


fused_experts.impl(
    triton_impl.fused_experts,
    name="triton",
    configs=_configs(),
    UP_STAGES=[3, 4, 6],
    DOWN_STAGES=[2, 3, 4, 6],
    where=_worth_trying,
)


@fused_experts.peer(name="sglang triton", requires=SGLANG_EXPERTS, adapter=into_out)
def sglang_triton(out: Tensor, **arguments: Any) -> Tensor:
    return sglang_experts(**arguments)

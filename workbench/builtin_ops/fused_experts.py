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
from ._layer_comparison import compare_if_large
from ._moe import routed_ids
from ._packed_peers import HUMMING, MARLIN, checked_once_converted, humming, marlin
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
    compare=compare_if_large,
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


def _ups(*choices: tuple[int, int, int], joined: bool = False) -> list[dict[str, Any]]:
    return [{"UP_N": n, "UP_WARPS": warps, "UP_STAGES": stages, "JOINED": joined} for n, warps, stages in choices]


def _downs(*choices: tuple[int, int, int], tiles: int = 1) -> list[dict[str, Any]]:
    return [{"DOWN_N": n, "DOWN_WARPS": w, "DOWN_STAGES": stages, "DOWN_TILES": tiles} for n, w, stages in choices]


def _configs() -> list[dict[str, Any]]:
    """Each regime combines its settings with the first products and second products that were fast in it."""
    fixed = {"DOTS": False, "BLOCK_M": 16, "SHORT_M": 256, "BLOCK_K": 64, "TALL": True, "SORT": True, "SPLIT_K": 1}
    short_steps = grid(BLOCK_M=[16, 32, 64], BLOCK_K=128)
    long_steps = grid(BLOCK_M=[16, 32], SHORT_M=16, BLOCK_K=256) + grid(BLOCK_M=64, SHORT_M=32, BLOCK_K=64)
    narrow = _ups((64, 4, 3)) + _ups((32, 4, 3), joined=True)
    regimes = [
        # A few tokens.
        (grid(DOTS=True), _ups((4, 4, 4), (8, 4, 4), (4, 16, 4)), _downs((4, 4, 3), (4, 4, 4), (4, 8, 3), (8, 4, 4))),
        (grid(SORT=False, SPLIT_K=[1, 2, 4], BLOCK_K=[128, 256]), _ups((32, 4, 4), joined=True), _downs((64, 4, 4))),
        # Limited by reading the weights, or by dequantising them.
        (short_steps, narrow + _ups((128, 4, 3), (128, 8, 4)), _downs((128, 4, 3)) + _downs((128, 4, 4), tiles=4)),
        (long_steps, narrow, _downs((64, 4, 3), (128, 4, 3))),
        # Limited by the tensor cores.
        (
            grid(BLOCK_M=128, SHORT_M=[32, 256], TALL=False),
            _ups((64, 4, 3), (128, 8, 4)) + _ups((128, 8, 4), joined=True),
            _downs((256, 8, 4)) + _downs((128, 8, 4), tiles=8) + _downs((64, 4, 4), tiles=16),
        ),
        (grid(BLOCK_M=64, SHORT_M=16, TALL=False), _ups((64, 4, 4), joined=True), _downs((128, 4, 4), tiles=8)),
        (
            grid(BLOCK_M=128, SHORT_M=32, BLOCK_K=[64, 128]) + grid(BLOCK_M=256, SHORT_M=[32, 64]),
            _ups((64, 8, 4), joined=True) + _ups((64, 4, 3)),
            _downs((128, 4, 3), (128, 8, 3)),
        ),
    ]
    return [
        fixed | each | up | down for listed, ups, downs in regimes for each in listed for up in ups for down in downs
    ]


def _fits(config: dict[str, Any], product: str, matrices: int, format: str) -> bool:
    """Whether a product's sums fit in the registers. The launcher itself fits its stages into shared memory."""
    # fp8 needs more, for one operand's sum of a step before it is scaled.
    held = matrices + (format == "fp8") * (matrices if config["JOINED"] else 1)
    return held * config["BLOCK_M"] * config[f"{product}_N"] <= 192 * 32 * config[f"{product}_WARPS"]


def _worth_trying(tokens: int, format: str, experts: int, intermediate: int, top_k: int, **config: Any) -> bool:
    is_packed, per_expert, rows = format in public.PACKED_FORMATS, tokens * top_k / experts, config["BLOCK_M"]
    if config["DOTS"] or not config["SORT"]:
        return tokens <= 4 and config["DOTS"] != is_packed
    if is_packed:  # only the left operand can stay in registers, and a short step cannot hide the dequantising
        suits_the_format = config["TALL"] and 4096 <= rows * config["BLOCK_K"] <= 16384 and config["UP_N"] <= 64
    else:  # a large block of slots makes the better left operand
        suits_the_format = config["BLOCK_K"] == 128 and rows <= 64 if config["TALL"] else True
    return (
        tokens > 1 and suits_the_format and min(1.5 * per_expert, 64 if format == "fp8" else 128) <= rows
        and rows <= max(16, 2 * per_expert) and (config["DOWN_TILES"] == 1 or format == "fp8" or intermediate <= 512)
        and _fits(config, "UP", 2, format) and _fits(config, "DOWN", 1, format)
    )  # fmt: skip


fused_experts.impl(triton_impl.fused_experts, name="triton", configs=_configs(), where=_worth_trying)


@fused_experts.peer(name="sglang triton", requires=SGLANG_EXPERTS, adapter=into_out)
def sglang_triton(out: Tensor, **arguments: Any) -> Tensor:
    return sglang_experts(**arguments)


for _peer, _module in ((marlin, MARLIN), (humming, HUMMING)):
    fused_experts.peer(_peer, requires=_module, adapter=checked_once_converted)

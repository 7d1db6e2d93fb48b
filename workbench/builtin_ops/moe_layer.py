"""`moe_layer`: its cases, config space and peers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
from serving_kernels.moe import layer as public
from serving_kernels.moe.layer import reference, triton_impl
from serving_kernels.moe.route import Rule
from serving_kernels.moe.route import reference as route_reference

from ..declaring import grid, op
from ..model_shapes import RouterName, router_named
from . import topk_route as routers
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
from ._moe import post_process
from ._producers import normalization


def inputs(
    tokens: int,
    model: RouterName = "qwen3",
    format: str = "16-bit",
    hidden: int = 2048,
    intermediate: int = 768,
    dtype: torch.dtype = torch.bfloat16,
    post: str = "none",
    shared: bool = False,
) -> dict[str, Any]:
    experts, biased, rule = router_named(model)
    return {
        "hidden": torch.randn(tokens, hidden, dtype=dtype),
        "router_weight": torch.randn(experts, hidden, dtype=dtype) * hidden**-0.5,
        "experts": random_experts(experts, hidden, intermediate, format, dtype),
        "bias": 0.01 * torch.randn(experts) if biased else None,
        "rule": rule,
        "post": post_process(post, tokens, experts),
        "shared": torch.randn(tokens, hidden, dtype=dtype) if shared else None,
        "out": torch.empty(tokens, hidden, dtype=dtype),
    }


def _route(
    router: Callable[..., sk.Routing], hidden: Tensor, router_weight: Tensor, **arguments: Any
) -> dict[str, Any]:
    """Run torch's product and then `router`, and return the arguments of `fused_experts`."""
    if hidden.is_cuda:
        logits = torch.mm(hidden, router_weight.T, out_dtype=torch.float32)
    else:
        logits = hidden.float() @ router_weight.float().T
    weights, ids, _ = router(logits, *(arguments.pop(name) for name in ("bias", "rule", "post")))
    return {"hidden": hidden, "weights": weights, "ids": ids, **arguments}


def eager(**arguments: Any) -> None:
    grouped_experts(**_route(routers.eager, **arguments))


def nbytes(**arguments: Any) -> int:
    return arguments["router_weight"].nbytes + experts_bytes(**_route(route_reference.topk_route, **arguments))


def flops(**arguments: Any) -> int:
    product = 2 * len(arguments["hidden"]) * arguments["router_weight"].numel()
    return product + experts_flops(**_route(route_reference.topk_route, **arguments))


_SIZES = [1, 8, 64]
_SMALL = {"hidden": 40, "intermediate": 24}

moe_layer = op(
    inputs=inputs,
    writes=["out", "post.load"],
    cases=grid(format=["16-bit", "fp8"], tokens=_SIZES)
    + grid(model="deepseek-v3", format="fp8", hidden=7168, intermediate=256, tokens=_SIZES),  # on eight ranks
    checks=[
        _SMALL | {"tokens": 0, "model": "mixtral"},
        _SMALL | {"tokens": 1, "model": "top2of4-sigmoid-bias-groups1of2-renorm-scale2.5", "shared": True},
        _SMALL | {"tokens": 9, "model": "top1of3-softmax", "post": "map+mask+count", "dtype": torch.float16},
    ],
    compare=compare_if_large,
    nbytes=nbytes,
    flops=flops,
    eager=eager,
    producer=normalization,
    contiguous="rows",
    table_case=public.table_case,
)(reference.moe_layer)


@moe_layer.impl
def auto(hidden: Tensor, rule: Rule, **arguments: Any) -> None:
    sk.moe_layer(hidden, **arguments, **rule._asdict())


moe_layer.impl(
    triton_impl.moe_layer,
    name="triton",
    ROWS=[1, 2, 4],
    num_warps=[2, 4, 8, 16],
    where=lambda tokens, ROWS, num_warps: tokens <= triton_impl.MAX_DOT_TOKENS and num_warps >= 2 * ROWS,
)


def _sglang(router: Callable[..., sk.Routing], out: Tensor, **arguments: Any) -> Tensor:
    return sglang_experts(**_route(router, **arguments))


for _name in ("sgl_kernel", "sglang triton"):  # SGLang has both routers, and which is faster depends on the model
    moe_layer.peer(
        functools.partial(_sglang, routers.topk_route[_name].function),
        name=f"sglang, {_name.removeprefix('sglang ')} router",
        requires=SGLANG_EXPERTS,
        adapter=into_out,
    )

"""`moe_layer` in Triton: a kernel for the router's product, with `topk_route` and `fused_experts` chained behind it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import cdiv, next_power_of_2
from ...runtime.triton import await_previous_kernel, launch_options
from ..experts import Experts, fused_experts
from ..experts.product_kernels import Product, fitted, matrix_of, multiply
from ..postprocess import PostProcess
from ..route import Rule, topk_route

# Up to this many tokens, each token rereads the router's weights from L2. A larger batch uses tiles.
MAX_DOT_TOKENS = 8
_MAX_DOT_BLOCK = 8192


@triton.jit
def _logits_by_dots(
    hidden, stride, weight, weight_stride, logits,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one token and a few whole rows of weights, so that all its loads are in flight at once."""
    token = tl.program_id(1).to(tl.int64)
    experts = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    await_previous_kernel(PDL)
    terms = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(hidden + token * stride + columns, columns < WIDTH, other=0.0)
        inside = (experts < EXPERTS)[:, None] & (columns < WIDTH)
        rows = tl.load(weight + experts[:, None] * weight_stride + columns, inside, other=0.0)
        terms += x.to(tl.float32) * rows.to(tl.float32)
    tl.store(logits + token * EXPERTS + experts, tl.sum(terms, 1), experts < EXPERTS)


@triton.jit(do_not_specialize=["tokens"])
def _logits_by_tiles(hidden, stride, tokens, matrix, logits, P: tl.constexpr, PDL: tl.constexpr):
    TILES: tl.constexpr = (P.outputs + P.block_n - 1) // P.block_n
    rows, tile = tl.program_id(0) // TILES * P.block_m + tl.arange(0, P.block_m), tl.program_id(0) % TILES
    experts = tile * P.block_n + tl.arange(0, P.block_n)[None, :]
    await_previous_kernel(PDL)
    sums, _ = multiply(hidden, stride, None, rows, rows < tokens, matrix, 0, tile, 0, P)
    inside = (rows < tokens)[:, None] & (experts < P.outputs)
    tl.store(logits + rows.to(tl.int64)[:, None] * P.outputs + experts, sums, inside)


def _tiles(tokens: int, experts: int, width: int) -> Product:
    """The product is small, so a smaller batch takes smaller tiles in order to keep the multiprocessors busy."""
    block_m, block_n, block_k = (16, 16, 256) if tokens <= 256 else (64, 64, 128) if tokens <= 4096 else (128, 128, 64)
    return Product(experts, width, block_m, block_n, block_k, stages=4)


def moe_layer(
    hidden: Tensor,
    router_weight: Tensor,
    experts: Experts,
    bias: Tensor | None,
    rule: Rule,
    post: PostProcess,
    shared: Tensor | None,
    out: Tensor,
    *,
    ROWS: int = 1,
    num_warps: int = 4,
    PDL: bool = True,
) -> None:
    """The config is that of the router's product for a few tokens, where a program takes `ROWS` experts."""
    (tokens, width), routed, options = hidden.shape, len(router_weight), launch_options(PDL, hidden.device)
    if not tokens:
        return
    logits = hidden.new_empty((tokens, routed), dtype=torch.float32)
    if tokens <= MAX_DOT_TOKENS:
        _logits_by_dots[cdiv(routed, ROWS), tokens](
            hidden, hidden.stride(0), router_weight, router_weight.stride(0), logits,
            routed, width, ROWS, min(next_power_of_2(width), _MAX_DOT_BLOCK), num_warps=num_warps, **options,
        )  # fmt: skip
    else:
        product = fitted(_tiles(tokens, routed, width), hidden)
        grid = (cdiv(tokens, product.block_m) * cdiv(routed, product.block_n),)
        matrix = matrix_of(router_weight[None])
        _logits_by_tiles[grid](hidden, hidden.stride(0), tokens, matrix, logits, product, **options)
    weights, ids, _ = topk_route(logits, bias=bias, post=post, **rule._asdict())
    fused_experts(hidden, experts, weights, ids, shared=shared, out=out, backend="triton")

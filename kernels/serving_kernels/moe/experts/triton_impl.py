"""`fused_experts` in Triton: sort the slots, multiply and activate, multiply again, and sum each token's slots."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import cdiv
from ...runtime.target import capability
from ...runtime.triton import launch_options
from ..align import align_blocks
from . import _stage_kernels as kernels
from ._dots import run_by_dots
from ._packed_layout import PACKED_FORMATS, RUN
from ._types import FP8, SCALE_BLOCK, Experts, require_fp8_support
from .product_kernels import Product, fitted, matrix_of

# A larger batch runs in chunks of this many tokens, which bounds the scratch memory.
CHUNK_TOKENS = 16384

_QUANTIZE_ROWS, _COMBINE_BLOCK, _MIN_TILE = 16, 1024, 16
_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# Activations, and their scales if they have been quantised.
_Rows = tuple[Tensor, Tensor | None]


def untuned(case: dict[str, Any]) -> dict[str, Any]:
    """A config from the sizes alone, for a GPU that has no tuned table. It follows what is fastest on an H100."""
    slots, per_expert, is_fp8 = case["tokens"] * case["top_k"], case["slots_per_expert"], case["format"] == "fp8"
    if case["format"] in PACKED_FORMATS:
        return _untuned_packed(case)
    if per_expert > 64:  # limited by the tensor cores, so the tiles are as large as the registers allow
        tiles = {"BLOCK_M": 128, "TALL": False, "DOWN_WARPS": 8}
        if is_fp8:
            return tiles | {"UP_STAGES": 3, "DOWN_N": 128, "DOWN_TILES": 8}
        return tiles | {"JOINED": True, "UP_N": 128, "UP_WARPS": 8, "DOWN_N": 256}
    if slots > 16:  # limited by reading the weights, which is done once if an expert's slots fit in one block
        block = _block_for(per_expert)
        is_wide = is_fp8 and min(slots, case["experts"]) * cdiv(case["intermediate"], 128) >= 256
        tiles = {"BLOCK_M": block, "TALL": block < 64, "DOWN_N": 128}
        return tiles | ({"UP_N": 128, "UP_WARPS": 8} if is_wide else {})  # wide enough to quantise its own result
    return {"DOTS": True, "UP_N": 4, "DOWN_N": 4, "DOWN_STAGES": 3}


def _untuned_packed(case: dict[str, Any]) -> dict[str, Any]:
    """The weights are always the left operand, the only one that wgmma takes from registers."""
    slots, per_expert = case["tokens"] * case["top_k"], case["slots_per_expert"]
    if per_expert > 64:  # a large block of slots shares the cost of dequantising
        return {"BLOCK_M": 128, "JOINED": True, "UP_WARPS": 8, "DOWN_N": 128, "DOWN_STAGES": 3}
    if slots > 16:
        block = _block_for(per_expert)
        return {"BLOCK_M": block, "BLOCK_K": 4096 // block, "UP_STAGES": 3, "DOWN_STAGES": 3}
    # One program cannot hide the latency of its own dequantising, so each multiprocessor gets about three.
    tiles = slots * cdiv(case["intermediate"], 32)
    splits = next((splits for splits in (1, 2, 4) if splits * tiles >= 320), 8)
    return {"SORT": case["tokens"] > 2, "SPLIT_K": splits, "BLOCK_K": 128, "JOINED": True, "UP_N": 32}


def _block_for(slots_per_expert: float) -> int:
    return 16 if slots_per_expert <= 8 else 32 if slots_per_expert <= 16 else 64


def fused_experts(
    hidden: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    shared: Tensor | None,
    out: Tensor,
    *,
    DOTS: bool = False,
    BLOCK_M: int = 16,
    SHORT_M: int = 256,
    BLOCK_K: int = 64,
    TALL: bool = True,
    SORT: bool = True,
    SPLIT_K: int = 1,
    INLINE_QUANT: bool = False,
    JOINED: bool = False,
    UP_N: int = 64,
    UP_WARPS: int = 4,
    UP_STAGES: int = 4,
    DOWN_N: int = 64,
    DOWN_WARPS: int = 4,
    DOWN_STAGES: int = 4,
    DOWN_TILES: int = 1,
    PDL: bool = True,
) -> None:
    """docs/experts.md explains the config. `UP_` is the product with `gate_up`, and `DOWN_` the one with `down`."""
    if is_fp8 := experts.gate_up.dtype == FP8:
        require_fp8_support(hidden.device)
    width, intermediate, options = experts.hidden_size, experts.intermediate_size, launch_options(PDL, hidden.device)
    # A table that has no entry for 4-bit weights may offer them one with DOTS, whose few rows would make no tile.
    up_n, down_n = max(UP_N, _MIN_TILE), max(DOWN_N, _MIN_TILE)
    block_k = SCALE_BLOCK if is_fp8 else BLOCK_K  # so that no step spans two scales
    up = Product(
        intermediate, width, BLOCK_M, up_n, block_k, UP_STAGES, min(SPLIT_K, cdiv(width, block_k)), tall=TALL,
        gated=True, joined=JOINED, interleaved=bool(experts.interleaved), fp8=is_fp8,
        biased=experts.gate_up_bias is not None,
    )  # fmt: skip
    down = Product(
        width, intermediate, BLOCK_M, down_n, block_k, DOWN_STAGES,
        tiles=DOWN_TILES, tall=TALL, fp8=is_fp8, biased=experts.down_bias is not None,
    )  # fmt: skip
    if experts.packing is not None:
        up = _packed(up, experts, experts.gate_up, experts.gate_up_zero)
        down = _packed(down, experts, experts.down, experts.down_zero)

    def run(hidden: Tensor, weights: Tensor, ids: Tensor, shared: Tensor | None, out: Tensor, sort: bool) -> None:
        if DOTS and experts.packing is None:
            steps = DOWN_STAGES - 1
            run_by_dots(hidden, experts, weights, ids, shared, out, UP_N, UP_WARPS, DOWN_N, DOWN_WARPS, steps, options)
            return
        chunk = _Chunk(experts, ids, hidden.dtype, BLOCK_M if sort else None, SHORT_M, options)
        x = chunk.quantize(hidden) if is_fp8 and not INLINE_QUANT else (hidden, None)
        x = chunk.gate_up_product(x, up, UP_WARPS)
        if is_fp8 and x[1] is None and not INLINE_QUANT:
            x = chunk.quantize(x[0])
        chunk.combine(chunk.down_product(x, down, DOWN_WARPS), weights, shared, out)

    for start in range(0, len(hidden), CHUNK_TOKENS):
        rows = slice(start, start + CHUNK_TOKENS)
        own_shared = None if shared is None else shared[rows]
        run(hidden[rows], weights[rows], ids[rows], own_shared, out[rows], sort=SORT and len(hidden) > 1)


def _packed(product: Product, experts: Experts, words: Tensor, zeros: Tensor | None) -> Product:
    return product._replace(
        group_size=experts.group_size, packing=experts.packing or "", zero_points=zeros is not None,
        row_words=words.stride(1), block_k=max(product.block_k, RUN), capability=capability(words.device),
    )  # fmt: skip


class _Chunk:
    """The launches for one chunk of tokens. Its slots are sorted into blocks of `block_size`, if that is given.

    A block with no more than `short_size` slots is multiplied as a smaller tile.
    """

    def __init__(
        self,
        experts: Experts,
        ids: Tensor,
        dtype: torch.dtype,
        block_size: int | None,
        short_size: int,
        options: dict[str, bool],
    ) -> None:
        self._experts, self._ids, self._dtype, self._options = experts, ids, dtype, options
        self._short_size = None if block_size is None or short_size >= block_size else short_size
        self._count, self._slots = ids.numel(), kernels.Slots(ids.shape[1], experts.num_experts)
        self._work: tuple[Any, ...]
        if block_size is None:
            self._blocks, self._work = self._count, (ids, ids.stride(0), None, self._count, self._slots)
        else:
            sorted_slots, block_experts, _ = align_blocks(ids, experts.num_experts, block_size)
            self._blocks, self._work = len(block_experts), (block_experts, 0, sorted_slots, self._count, self._slots)

    def _empty(self, rows: int, width: int, quantized: bool = False) -> _Rows:
        values = self._ids.new_empty((rows, width), dtype=FP8 if quantized else self._dtype)
        return values, values.new_empty((rows, cdiv(width, SCALE_BLOCK)), dtype=torch.float32) if quantized else None

    def _grid(self, product: Product) -> tuple[int, int]:
        return self._blocks * cdiv(product.outputs, product.block_n * product.tiles), product.splits

    def _products(self, product: Product, x: Tensor) -> tuple[Product, Product]:
        """For a full block, and for a short one."""
        full, rows = fitted(product, x), self._short_size
        return full, full if rows is None else full._replace(block_m=rows, tall=full.tall or rows < 64)

    def quantize(self, hidden: Tensor) -> _Rows:
        tokens, width = hidden.shape
        out = self._empty(tokens, width, quantized=True)
        grid = (cdiv(tokens, _QUANTIZE_ROWS) * cdiv(width, SCALE_BLOCK),)
        kernels.quantize_hidden[grid](hidden, hidden.stride(0), tokens, *out, width, _QUANTIZE_ROWS, **self._options)
        return out

    def gate_up_product(self, x: _Rows, product: Product, warps: int) -> _Rows:
        """Quantising needs a whole block of columns in one program. If no kernel here has one, it is left undone."""
        experts, count, width, splits = self._experts, self._count, product.outputs, product.splits
        out = self._empty(count, width, quantized=product.fp8 and (splits > 1 or product.block_n == SCALE_BLOCK))
        sums = (self._ids.new_empty((splits, 2, count, width), dtype=torch.float32), None) if splits > 1 else out
        finish = experts.activation, _DTYPES[self._dtype]
        matrix = matrix_of(experts.gate_up, experts.gate_up_scale, experts.gate_up_bias, experts.gate_up_zero)
        kernels.gate_up_product[self._grid(product)](
            x[0], x[0].stride(0), x[1], matrix, *sums,
            *self._work, *self._products(product, x[0]), *finish, num_warps=warps, **self._options,
        )  # fmt: skip
        if splits > 1:
            grid = count, cdiv(width, SCALE_BLOCK)
            kernels.activate_splits[grid](sums[0], count, *out, width, splits, *finish, num_warps=1, **self._options)
        return out

    def down_product(self, x: _Rows, product: Product, warps: int) -> Tensor:
        out, _ = self._empty(self._count, product.outputs)
        matrix = matrix_of(
            self._experts.down, self._experts.down_scale, self._experts.down_bias, self._experts.down_zero
        )
        grid, products = self._grid(product), self._products(product, x[0])
        kernels.down_product[grid](*x, matrix, out, *self._work, *products, num_warps=warps, **self._options)
        return out

    def combine(self, slots: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor) -> None:
        (tokens, width), ids = out.shape, self._ids
        kernels.combine[tokens, cdiv(width, _COMBINE_BLOCK)](
            slots, weights, weights.stride(0), ids, ids.stride(0), shared, 0 if shared is None else shared.stride(0),
            out, out.stride(0), self._slots, width, _COMBINE_BLOCK, **self._options,
        )  # fmt: skip

"""The peers of `fused_experts` for 4-bit weights: Marlin and Humming, each with SGLang's kernels around it.

Each keeps its weights in a layout of its own. They are converted at the first call, which is not timed.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import serving_kernels as sk
from serving_kernels.moe.experts import GPT_OSS_ALPHA, GPT_OSS_LIMIT, unpack_codes, unpack_scales
from serving_kernels.tooling import cdiv

from ..declaring import Unsupported
from ._experts import into_out

MARLIN = "sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe"
HUMMING = "humming.layer"

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes hidden, weights and ids

# The converted layers of each set of weights, for as long as those live.
_layers = WeakTensorKeyDictionary()


class _Matrices(NamedTuple):
    """One product's weights, as checkpoints store them."""

    pairs: Tensor  # [experts, rows, depth / 2], with the even term's code in the low bits
    scales: Tensor  # [experts, rows, groups]
    bias: Tensor | None


def _matrices(experts: sk.Experts, name: str) -> _Matrices:
    assert experts.packing is not None
    codes = unpack_codes(getattr(experts, name))
    scales = unpack_scales(getattr(experts, f"{name}_scale"), experts.packing, codes.shape[2] // experts.group_size)
    return _Matrices(codes[..., 0::2] | codes[..., 1::2] << 4, scales.contiguous(), getattr(experts, f"{name}_bias"))


def _run(
    convert: Callable[[sk.Experts], Layer],
    hidden: Tensor,
    experts: sk.Experts,
    weights: Tensor,
    ids: Tensor,
    shared: Tensor | None,
) -> Tensor:
    is_plain = experts.gate_up_zero is None and experts.down_zero is None and shared is None
    if experts.packing not in ("int4_bf16", "mxfp4") or hidden.dtype != torch.bfloat16 or not is_plain:
        raise Unsupported("it is timed with 4-bit weights alone, in bf16 and without zero points or a shared expert")
    if experts.activation not in ("silu", "gpt_oss") or experts.hidden_size % 64 or experts.intermediate_size % 64:
        raise Unsupported("it takes SiLU or gpt-oss's activation, and sizes that are multiples of 64")
    layers = _layers.setdefault(experts.gate_up, {})
    if convert not in layers:
        layers[convert] = convert(experts)
    return layers[convert](hidden, weights, ids)


def checked_once_converted(peer: Callable[..., Tensor], **arguments: Any) -> None:
    """The adapter. A check's graph is replayed on new weights, which a peer that has converted the old ones misses."""
    if arguments["hidden"].is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported("it converts its weights once, outside the graph")
    into_out(peer, **arguments)


def _for_marlin(matrices: _Matrices, more_rows: int, more_terms: int, group_size: int) -> _Matrices:
    """Pad with zeros, and put the scales and biases in the order in which Marlin's threads read them."""
    from sglang.kernels.ops.quantization.gptq_marlin_repack import gptq_marlin_repack

    pairs = F.pad(matrices.pairs, (0, more_terms // 2, 0, more_rows))
    (count, rows, half_depth), as_given = pairs.shape, pairs.new_empty(0, dtype=torch.int32)
    words = pairs.view(torch.int32).mT.contiguous()
    tiles = torch.stack([gptq_marlin_repack(each, as_given, 2 * half_depth, rows, 4) for each in words])
    scales = F.pad(matrices.scales, (0, more_terms // group_size, 0, more_rows)).mT.reshape(-1, 8, 8).mT
    if scales.dtype == torch.uint8:
        scales = scales.reshape(-1, 2, 2).mT.contiguous().view(torch.float8_e8m0fnu)
    bias = matrices.bias
    if bias is not None:
        bias = F.pad(bias, (0, more_rows)).view(-1, 4, 4, 2).transpose(1, 2).reshape(count, rows)
    return _Matrices(tiles, scales.reshape(count, -1, rows), bias)


def _marlin_layer(experts: sk.Experts) -> Layer:
    """As SGLang serves it, the hidden size is padded to a multiple of 256."""
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe

    width = experts.hidden_size
    padding = cdiv(width, 256) * 256 - width
    up = _for_marlin(_matrices(experts, "gate_up"), 0, padding, experts.group_size)
    down = _for_marlin(_matrices(experts, "down"), padding, 0, experts.group_size)
    locks = up.pairs.new_zeros(4 * torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)
    options = {"gemm1_alpha": GPT_OSS_ALPHA, "clamp_limit": GPT_OSS_LIMIT} if experts.activation == "gpt_oss" else {}

    def layer(hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return fused_marlin_moe(
            F.pad(hidden, (0, padding)) if padding else hidden, up.pairs, down.pairs, up.scales, down.scales,
            weights, weights, ids, w1_bias=up.bias, w2_bias=down.bias, workspace=locks, num_bits=4, **options,
        )[:, :width]  # fmt: skip

    return layer


def _humming_product(matrices: _Matrices, group_size: int) -> tuple[Callable[..., Tensor], list[Any]]:
    """Return the product, and Humming's own choice of tiles for each range of slot counts."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    (count, rows, half_depth), tensors = matrices.pairs.shape, {"weight_scale": matrices.scales}
    form: dict[str, Any]
    if matrices.scales.dtype == torch.uint8:
        form, tensors["weight"] = {"quant_method": "mxfp4"}, matrices.pairs
    else:
        form = {"quant_method": "compressed-tensors", "format": "pack-quantized", "strategy": "group"}
        form |= {"type": "int", "num_bits": 4, "group_size": group_size}
        tensors["weight_packed"] = matrices.pairs.view(torch.int32)
    if matrices.bias is not None:
        tensors["bias"] = matrices.bias
    with matrices.pairs.device:
        product = HummingLayer(
            rows, 2 * half_depth, form, pad_n_to_multiple=256, pad_k_to_multiple=128, num_experts=count,
            has_bias="bias" in tensors, torch_dtype=torch.bfloat16,
        )  # fmt: skip
    product.load_from_tensors(tensors)
    product.transform()
    tiles = get_heuristics_config(product.humming_config, gemm_type="indexed")
    return functools.partial(product, compute_config=json.dumps({"gemm_type": "indexed"})), tiles


def humming_tiles(up: list[Any], down: list[Any], slots: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Choose each product's tile from its (more than, at most, tile) ranges of slot counts.

    The slots are sorted into blocks once, but the products' own choices may differ in their rows, which gives wrong
    results. The second product therefore takes the nearest of its tiles that has the rows of the first one's.
    """
    first = next(tile for above, most, tile in up if above < slots <= most)
    alike = [each for each in down if each[2]["block_shape"][0] == first["block_shape"][0]]
    if not alike:
        raise Unsupported("its two products have no block size in common")
    return first, min(alike, key=lambda each: max(each[0] + 1 - slots, slots - each[1]))[2]


def _humming_layer(experts: sk.Experts) -> Layer:
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.activation.minimax_m3_swiglu import swiglu_oai_split
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum
    from sglang.srt.layers.moe.moe_runner.triton_utils import moe_align_block_size

    up, up_tiles = _humming_product(_matrices(experts, "gate_up"), experts.group_size)
    down, down_tiles = _humming_product(_matrices(experts, "down"), experts.group_size)
    count, doubled, is_silu = experts.num_experts, 2 * experts.intermediate_size, experts.activation == "silu"

    def layer(hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        slots = ids.numel()
        tiles = humming_tiles(up_tiles, down_tiles, slots)
        first, second = map(json.dumps, tiles)
        order, block_experts, padded = moe_align_block_size(ids, tiles[0]["block_shape"][0], count)
        blocks = {"sorted_ids": order, "expert_ids": block_experts, "num_tokens_padded": padded, "valid_shape_m": slots}
        both = up(hidden, hidden.new_empty(slots, doubled), top_k=ids.shape[1], tuning_config=first, **blocks)
        activated = silu_and_mul(both) if is_silu else swiglu_oai_split(both, GPT_OSS_ALPHA, 1.0, GPT_OSS_LIMIT)
        results = down(activated, hidden.new_empty(slots, hidden.shape[1]), top_k=1, tuning_config=second, **blocks)
        return moe_fused_mul_sum(results.view(*ids.shape, -1), weights)

    return layer


def marlin(out: Tensor, **arguments: Any) -> Tensor:
    return _run(_marlin_layer, **arguments)


def humming(out: Tensor, **arguments: Any) -> Tensor:
    return _run(_humming_layer, **arguments)

"""Small, hot GPU kernels of LLM serving: the steps around an MoE layer's experts, grammar bitmasks and sampling."""

from . import runtime
from .grammar.argmax import masked_argmax
from .grammar.bitmask import apply_bitmask
from .moe.align import Alignment, align_blocks
from .moe.experts import Experts, fused_experts
from .moe.layer import moe_layer
from .moe.permute import Permutation, permute
from .moe.postprocess import PostProcess, Routing, topk_postprocess
from .moe.reduce import sum_reduce
from .moe.route import topk_route
from .parallel import PackedTokens, Placement, pack_tokens, rebalance, unpack_tokens
from .sampling import sample

__all__ = [
    "Alignment",
    "Experts",
    "PackedTokens",
    "Permutation",
    "Placement",
    "PostProcess",
    "Routing",
    "align_blocks",
    "apply_bitmask",
    "fused_experts",
    "masked_argmax",
    "moe_layer",
    "pack_tokens",
    "permute",
    "rebalance",
    "runtime",
    "sample",
    "sum_reduce",
    "topk_postprocess",
    "topk_route",
    "unpack_tokens",
]

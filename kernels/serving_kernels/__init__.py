"""Small, hot GPU kernels of LLM serving: MoE routing and reduction, and grammar token bitmasks."""

from . import runtime
from .grammar.bitmask import apply_bitmask
from .moe.postprocess import PostProcess, Routing, topk_postprocess
from .moe.reduce import sum_reduce
from .moe.route import topk_route

__all__ = ["PostProcess", "Routing", "apply_bitmask", "runtime", "sum_reduce", "topk_postprocess", "topk_route"]

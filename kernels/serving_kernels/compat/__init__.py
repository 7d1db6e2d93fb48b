"""Other engines' signatures over our kernels, one module for each engine. None of them imports its engine."""

from . import sgl_kernel, sglang, vllm, xgrammar

__all__ = ["sgl_kernel", "sglang", "vllm", "xgrammar"]

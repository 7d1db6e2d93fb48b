"""Drop-in replacements for other engines' functions, with one module per engine. None of them imports its engine."""

from . import sgl_kernel, sglang, vllm, xgrammar

__all__ = ["sgl_kernel", "sglang", "vllm", "xgrammar"]

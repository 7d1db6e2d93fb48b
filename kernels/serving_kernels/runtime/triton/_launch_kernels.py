"""Helpers shared by all our Triton kernels."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..target import capability


def launch_options(dependent: bool, device: torch.device) -> dict[str, bool]:
    """Keyword arguments for a kernel that calls `await_previous_kernel(PDL)`.

    Programmatic dependent launch (PDL) lets a kernel start while the previous one is still running. It needs sm_90.
    """
    enabled = dependent and capability(device) >= 90
    # Fused multiply-add is set explicitly because its default differs between Triton releases.
    return {"PDL": enabled, "launch_pdl": enabled, "enable_fp_fusion": True}


@triton.jit
def await_previous_kernel(PDL: tl.constexpr):
    """Wait for the previous kernel under PDL. A kernel must call this before its first load or store."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

"""Run the experts of a Hugging Face transformers model with `fused_experts`."""

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from ..moe.experts import ACTIVATIONS, FP8, SCALE_BLOCK, Experts, fused_experts
from ..moe.experts.reference import activate
from ..runtime import arguments as check

__all__ = ["register"]


def register(name: str = "serving_kernels", *, backend: str = "auto") -> str:
    """Register `fused_experts` as an experts implementation of transformers, for 16-bit and block fp8 weights.

    Return `name`, to pass to `model.set_experts_implementation` or as `experts_implementation=`. It is for inference
    only. A model whose experts the kernels cannot compute raises NotImplementedError at its first call.
    """
    check.one_of("backend", backend, ("auto", "reference", *fused_experts.backends.names))

    def forward(module: torch.nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if module.training and torch.is_grad_enabled():
            raise RuntimeError(f"the experts implementation {name!r} computes no gradients: call model.eval()")
        return fused_experts(hidden_states, _experts_of(module), top_k_weights, top_k_index, backend=backend)

    for interface in (ExpertsInterface, FP8ExpertsInterface):
        interface.register(name, forward)
    return name


def _experts_of(module: Any) -> Experts:
    """The module's tensors are read at each call, because moving a model or loading weights may replace them."""
    if not hasattr(module, "_serving_kernels_gate"):
        _require_supported(module)
        module._serving_kernels_gate = _identify_gate(module)
    activation, interleaved = module._serving_kernels_gate
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        if gate_up.stride(1) != 1 or down.stride(1) != 1:
            _transpose_storage(gate_up, down)
        gate_up, down = gate_up.mT, down.mT
    is_fp8 = gate_up.dtype == FP8
    return Experts(
        gate_up,
        down,
        gate_up_scale=module.gate_up_proj_scale_inv if is_fp8 else None,
        down_scale=module.down_proj_scale_inv if is_fp8 else None,
        gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        activation=activation,
        interleaved=interleaved,
    )


@torch.compiler.disable
def _require_supported(module: Any) -> None:
    lacking = {
        "no gate": not module.has_gate,
        "a norm after each expert": getattr(module, "has_post_expert_norm", False),
    }
    if hasattr(module, "down_proj_scale_inv"):
        block, scale_dtype = tuple(module.block_size or ()), module.down_proj_scale_inv.dtype
        lacking |= {
            f"weights of {module.down_proj.dtype}": not module.down_proj.is_floating_point(),
            f"scales for blocks of {module.block_size}": block != (SCALE_BLOCK, SCALE_BLOCK),
            f"scales of {scale_dtype}": module.down_proj.dtype == FP8 and scale_dtype != torch.float32,
            "static activation scales": module.activation_scheme != "dynamic",
        }
    if found := [what for what, applies in lacking.items() if applies]:
        raise NotImplementedError(f"{type(module).__name__} has {' and '.join(found)}, which fused_experts cannot run")


@torch.compiler.disable
def _identify_gate(module: Any) -> tuple[str, bool]:
    """Find the activation, and whether it is interleaved, by what it computes. Many models add limits of their own."""
    sizes = torch.logspace(-1, 3, 32, dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).T[:, :, None].expand(-1, -1, 2)
    for activation, interleaved in itertools.product(ACTIVATIONS, (False, True)):
        both = torch.stack([gate, up], 2 if interleaved else 1).flatten(1)
        errors = (module._apply_gate(both) - activate(gate, up, activation)).abs()
        if (errors <= 1e-5 * (1 + gate.abs()) * (1 + up.abs())).all():
            return activation, interleaved
    raise NotImplementedError(
        f"the activation of {type(module).__name__} is none of those that fused_experts has: {', '.join(ACTIVATIONS)}"
    )


@torch.compiler.disable
def _transpose_storage(*parameters: Tensor) -> None:
    """Make each output's weights consecutive in memory. The shapes and values stay, but the addresses change."""
    if parameters[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the first call rearranges these experts' weights, so run the model once before a capture")
    for parameter in parameters:
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.mT.contiguous().mT

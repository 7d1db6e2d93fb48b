"""What the engines' routers share."""

import torch

from ..runtime import arguments as check


def same_tokens(hidden_states: torch.Tensor, gating_output: torch.Tensor) -> None:
    if hidden_states.shape[0] != gating_output.shape[0]:
        raise ValueError(
            f"hidden_states has {hidden_states.shape[0]} rows but gating_output has {gating_output.shape[0]}"
        )


def unit_stride(logits: torch.Tensor) -> torch.Tensor:
    """For the routers that take any strides, such as those of a transposed product."""
    return logits if logits.stride(-1) == 1 else logits.contiguous()


def shaped(name: str, value: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """For a tensor that only torch operations see, which would broadcast a wrong shape."""
    if value.shape != shape:
        raise ValueError(f"{name} has shape {list(value.shape)} but must have {list(shape)}")
    check.on_device(name, value, device)


def biased_logits(logits: torch.Tensor, softcap: float, name: str, bias: torch.Tensor) -> torch.Tensor:
    """SGLang adds a softmax's bias to the capped logits, so unlike `topk_route`'s it changes the weights."""
    check.tensor("logits", logits, check.FLOATS, (2,))
    shaped(name, bias, (logits.shape[1],), logits.device)
    # An fp32 bias makes the sum fp32, with no launch to widen the logits.
    if not softcap:
        return logits + bias.float()
    return torch.add(bias.float(), torch.tanh(logits.float() / softcap), alpha=softcap)

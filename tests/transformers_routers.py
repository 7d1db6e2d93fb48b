"""The MoE blocks of transformers' own models, to compare our routing and model shapes with."""

import copy
import importlib
import inspect
import re

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

HIDDEN = 16
_LAYER = 3  # past DeepSeek-V4's hash layers
# For modules that have several blocks, or none with an `experts` attribute.
_BLOCKS = {
    "dots3_note_text": "Dots3NoteTextMoE",
    "ernie4_5_vl_moe_text": "Ernie4_5_VLMoeMoeBlock",
    "jetmoe": "JetMoeMoE",
    "qwen3_omni_moe_talker_text": "Qwen3OmniMoeTalkerTextSparseMoeBlock",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextSparseMoeBlock",
}


def config_class(model_type):
    """Some inner configs are not registered, so those are looked up beside the config whose name starts theirs."""
    for outer in sorted(transformers.CONFIG_MAPPING.keys(), key=len, reverse=True):
        if outer == model_type:
            return transformers.CONFIG_MAPPING[outer]
        if model_type.startswith(f"{outer}_"):
            for value in vars(inspect.getmodule(transformers.CONFIG_MAPPING[outer])).values():
                if isinstance(value, type) and getattr(value, "model_type", None) == model_type:
                    return value
    pytest.skip(f"transformers {transformers.__version__} has no {model_type}")


def their_config(model_type, **fields):
    return config_class(model_type)(**copy.deepcopy(fields))


def _block_class(config):
    if name := MODEL_MAPPING_NAMES.get(config.model_type):  # some types run another type's code
        module = inspect.getmodule(getattr(transformers, name))
    else:
        module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    if config.model_type in _BLOCKS:
        return getattr(module, _BLOCKS[config.model_type])
    classes = inspect.getsource(module).split("\nclass ")
    (name,) = (source.partition("(")[0] for source in classes if "self.experts = " in source)
    return getattr(module, name)


def full_block(config):
    """The block at the config's own sizes, with uninitialised weights on the default device."""
    block_class = _block_class(config)
    config._experts_implementation = "eager"
    by_layer = "layer_idx" in inspect.signature(block_class).parameters
    return (block_class(config, _LAYER) if by_layer else block_class(config)).eval()


def moe_block(config, hidden=HIDDEN, intermediate=2):
    """The block with random weights, shrunk in all that routing does not depend on."""
    config = copy.deepcopy(config)
    for part in filter(None, [config, getattr(config, "ffn_config", None)]):
        part.hidden_size = hidden
        for name, value in list(vars(part).items()):
            if value and re.search("(intermediate|ffn_hidden)_size$|share_expert_dim", name):
                setattr(part, name, [intermediate] * len(value) if isinstance(value, list) else intermediate)
    block = full_block(config)
    for name, tensor in block.state_dict().items():
        torch.nn.init.normal_(tensor, std=0.02 if name.endswith("bias") else 0.3)
    return block


def routed_part(block):
    """The module that holds the router and the routed experts."""
    return getattr(block, "text_moe", block)


def their_routing(block, tokens):
    """Logits, the selection bias if there is one, and the weight [tokens, experts] that each expert's output gets."""
    hidden, tensors = torch.randn(1, tokens, HIDDEN), routed_part(block).state_dict()

    def find(pattern):
        return next((tensor for name, tensor in tensors.items() if re.fullmatch(pattern, name)), None)

    logits = torch.nn.functional.linear(hidden[0], find(r"(gate|router)\.(\w+\.)?weight"), find(r"router\.bias"))
    bias = find(r".*(correction|expert)_bias")
    return logits, bias if bias is None else bias.flatten(), _weights(block, hidden, torch.zeros_like(logits)).detach()


def _weights(block, hidden, zeros):
    if type(block).__name__ == "Llama4TextMoe":  # it scales the inputs of all its experts, and passes no ids
        return block.router(hidden[0])[0]
    if type(block).__name__ == "JetMoeMoE":  # it sorts the slots by expert
        _, rows, weights, counts, _ = block.router(hidden[0])
        return zeros.index_put((rows, torch.repeat_interleave(torch.tensor(counts))), weights)
    seen, factor = [], torch.zeros((), requires_grad=True)

    def experts(rows, ids, weights):
        seen.extend([ids, weights])
        return torch.zeros_like(rows) + factor

    routed_part(block).experts.forward = experts
    block.post_mlp_layernorm = torch.nn.Identity()  # A.X-K1 normalises the block's output
    output = block(hidden)
    # Some blocks scale the experts' sum instead of the weights. The gradient is that scale.
    (scale,) = torch.autograd.grad((output[0] if isinstance(output, tuple) else output).flatten()[0], factor)
    ids, weights = (tensor.flatten(0, -2) for tensor in seen)
    return zeros.scatter(1, ids, weights * scale)


def assert_routes_as(routing, theirs):
    ours = torch.zeros_like(theirs).scatter(1, routing.ids.long().cpu(), routing.weights.cpu())
    assert torch.equal(ours != 0, theirs != 0)
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=1e-7)

import pytest
import torch
import transformers

import serving_kernels as sk
from tests.support import backends

HIDDEN = 16
DEEPSEEK_V3 = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
DEEPSEEK_V2 = {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
QWEN3 = {"num_experts": 128, "num_experts_per_tok": 8}


def moe_block(config, block_name):
    """The block with random weights. `config` is shrunk in all that routing does not depend on."""
    for name, size in {"hidden_size": HIDDEN, "intermediate_size": 2, "moe_intermediate_size": 2}.items():
        setattr(config, name, size)
    modeling = type(config).__module__.replace("configuration_", "modeling_")
    block_class = getattr(pytest.importorskip(modeling), block_name)
    config._experts_implementation = "eager"
    block = (
        block_class(config, 3) if config.model_type == "deepseek_v4" else block_class(config)
    )  # past its hash layers
    for tensor in block.parameters():
        torch.nn.init.normal_(tensor, std=0.3)
    for tensor in block.buffers():
        torch.nn.init.normal_(tensor, std=0.1)
    return block.eval()


@torch.no_grad()
def their_routing(block, tokens):
    """Logits, the selection bias if there is one, and the weight [tokens, experts] that each expert's output gets."""
    hidden, router = torch.randn(1, tokens, HIDDEN), block.gate if hasattr(block, "gate") else block.router
    logits = torch.nn.functional.linear(hidden[0], router.weight, getattr(router, "bias", None))
    bias = next((tensor for name, tensor in block.named_buffers() if name.endswith("correction_bias")), None)
    if type(block).__name__ == "Llama4TextMoe":  # it scales the inputs of all its experts, and passes no ids
        return logits, bias, router(hidden[0])[0]
    seen = []
    block.experts.register_forward_pre_hook(lambda _, args: seen.extend(args[1:]))
    block(hidden)
    ids, weights = seen
    # MiniMax-M3's block scales the sum instead of the weights.
    return logits, bias, torch.zeros_like(logits).scatter(1, ids, weights * getattr(block, "routed_scaling_factor", 1))


def assert_routes_as(routing, theirs):
    ours = torch.zeros_like(theirs).scatter(1, routing.ids.long().cpu(), routing.weights.cpu())
    assert torch.equal(ours != 0, theirs != 0)
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=1e-7)


@backends
@pytest.mark.parametrize(
    ("model_type", "block_name", "fields", "rule"),
    [
        pytest.param(
            "deepseek_v3",
            "DeepseekV3MoE",
            DEEPSEEK_V3 | {"routed_scaling_factor": 2.5},
            {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
            id="DeepSeek-V3",
        ),
        pytest.param(
            "deepseek_v2",
            "DeepseekV2Moe",
            DEEPSEEK_V2 | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
            {"groups": 8, "top_groups": 3, "renormalize": False, "scale": 16},
            id="DeepSeek-V2",
        ),
        pytest.param(
            "deepseek_v2",
            "DeepseekV2Moe",
            {"n_routed_experts": 64, "num_experts_per_tok": 6},
            {"renormalize": False},
            id="DeepSeek-V2-Lite",
        ),
        pytest.param("qwen3_moe", "Qwen3MoeSparseMoeBlock", QWEN3 | {"norm_topk_prob": True}, {}, id="Qwen3-MoE"),
        pytest.param("mixtral", "MixtralSparseMoeBlock", {"num_local_experts": 8}, {}, id="Mixtral"),
        pytest.param("gpt_oss", "GptOssMLP", {"num_local_experts": 128}, {}, id="gpt-oss"),
        pytest.param(
            "llama4_text",
            "Llama4TextMoe",
            {"num_local_experts": 128},
            {"scoring": "sigmoid", "renormalize": False},
            id="Llama-4",
        ),
    ],
)
def test_routes_as_transformers_does(model_type, block_name, fields, rule, backend, device):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    logits, bias, theirs = their_routing(moe_block(config, block_name), tokens=6 if device == "cpu" else 67)
    bias = None if bias is None else bias.to(device)
    routing = sk.topk_route(logits.to(device), config.num_experts_per_tok, bias=bias, backend=backend, **rule)
    assert_routes_as(routing, theirs)

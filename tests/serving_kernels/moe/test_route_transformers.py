import pytest
import transformers

import serving_kernels as sk
from tests.support import backends
from tests.transformers_routers import assert_routes_as, moe_block, their_routing

DEEPSEEK_V3 = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
DEEPSEEK_V2 = {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
QWEN3 = {"num_experts": 128, "num_experts_per_tok": 8}


@backends
@pytest.mark.parametrize(
    ("model_type", "fields", "rule"),
    [
        pytest.param(
            "deepseek_v3",
            DEEPSEEK_V3 | {"routed_scaling_factor": 2.5},
            {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
            id="DeepSeek-V3",
        ),
        pytest.param(
            "deepseek_v2",
            DEEPSEEK_V2 | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
            {"groups": 8, "top_groups": 3, "renormalize": False, "scale": 16},
            id="DeepSeek-V2",
        ),
        pytest.param(
            "deepseek_v2",
            {"n_routed_experts": 64, "num_experts_per_tok": 6},
            {"renormalize": False},
            id="DeepSeek-V2-Lite",
        ),
        pytest.param("qwen3_moe", QWEN3 | {"norm_topk_prob": True}, {}, id="Qwen3-MoE"),
        pytest.param("mixtral", {"num_local_experts": 8}, {}, id="Mixtral"),
        pytest.param("gpt_oss", {"num_local_experts": 128}, {}, id="gpt-oss"),
        pytest.param(
            "llama4_text",
            {"num_local_experts": 128},
            {"scoring": "sigmoid", "renormalize": False},
            id="Llama-4",
        ),
    ],
)
def test_routes_as_transformers_does(model_type, fields, rule, backend, device):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    logits, bias, theirs = their_routing(moe_block(config), tokens=6 if device == "cpu" else 67)
    bias = None if bias is None else bias.to(device)
    routing = sk.topk_route(logits.to(device), config.num_experts_per_tok, bias=bias, backend=backend, **rule)
    assert_routes_as(routing, theirs)

"""What each `model_type` means, as transformers' modelling code and config classes define it."""

from typing import Any, NamedTuple

# Each setting of a model, and its spellings across config files.
SPELLINGS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token"),
    "scoring": ("scoring_func", "moe_router_activation_func"),
    "biased": ("use_routing_bias",),
    "method": ("topk_method",),
    "groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group",),
    "renormalize": ("norm_topk_prob", "moe_renormalize"),
    "scale": ("routed_scaling_factor",),
    "shared": ("n_shared_experts", "num_shared_experts"),
    "hidden": ("hidden_size",),
    "latent": ("moe_latent_size", "routed_expert_hidden_size"),
    "vocab": ("vocab_size",),
}
_DEFAULTS = {
    "scoring": "softmax",
    "biased": False,
    "method": "greedy",
    "groups": 1,
    "top_groups": 1,
    "renormalize": True,
    "scale": 1.0,
    "shared": 0,
    "latent": None,
}


class ModelType(NamedTuple):
    """`keys` are the config keys that the model's code reads. `defaults` apply to omitted and unread settings."""

    keys: frozenset[str]
    defaults: dict[str, Any]


def _type(keys: str, experts: int, top_k: int | None, hidden: int, vocab: int, **others: Any) -> ModelType:
    sizes = {"experts": experts, "top_k": top_k, "hidden": hidden, "vocab": vocab}
    return ModelType(
        frozenset(f"num_experts_per_tok hidden_size vocab_size {keys}".split()), _DEFAULTS | sizes | others
    )


_NO_AUX = {"biased": True, "method": "noaux_tc"}
_SIGMOID = {"scoring": "sigmoid", "shared": 1, **_NO_AUX}
_GROUPS = "n_group topk_group routed_scaling_factor"
_V3_ROUTER = f"n_routed_experts num_local_experts norm_topk_prob {_GROUPS}"
_V3 = f"{_V3_ROUTER} n_shared_experts"
_EITHER = "num_local_experts num_experts"
_KIMI = (
    f"{_EITHER} {_GROUPS} num_experts_per_token num_expert_group norm_topk_prob moe_renormalize "
    "n_shared_experts num_shared_experts routed_expert_hidden_size"  # the last is Kimi-K3's, which transformers lacks
)
_V2 = f"n_routed_experts num_experts n_shared_experts topk_method {_GROUPS}"
_V4 = "n_routed_experts num_local_experts scoring_func routed_scaling_factor"
_DEEPSEEK_V3 = _type(_V3, 256, 8, 7168, 129280, groups=8, top_groups=4, scale=2.5, **_SIGMOID)

MODEL_TYPES = {
    "deepseek_v2": _type(_V2, 64, None, 4096, 102400, groups=None, top_groups=None, renormalize=False, shared=2),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3._replace(keys=_DEEPSEEK_V3.keys | {"num_experts"}),
    "deepseek_v4": _type(_V4, 256, 6, 4096, 129280, scoring="sqrtsoftplus", scale=1.5, shared=1, **_NO_AUX),
    "glm4_moe": _type(_V3, 128, 8, 4096, 151552, **_SIGMOID),
    "glm4_moe_lite": _type(_V3, 64, 4, 2048, 154880, scale=1.8, **_SIGMOID),
    "glm4v_moe_text": _type(_V3, 128, 8, 4096, 151424, **_SIGMOID),
    "glm_moe_dsa": _type(f"{_V3} num_experts", 256, 8, 6144, 154880, scale=2.5, **_SIGMOID),
    "gpt_oss": _type(_EITHER, 128, 4, 2880, 201088),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": _type(_KIMI, 256, 8, 2304, 163840, scale=2.446, **_SIGMOID),
    "llama4_text": _type("num_local_experts", 16, 1, 5120, 202048, scoring="sigmoid", renormalize=False, shared=1),
    "minimax_m2": _type(_EITHER, 256, 8, 3072, 200064, scoring="sigmoid", **_NO_AUX),
    "minimax_m3_vl_text": _type(f"{_EITHER} routed_scaling_factor", 128, 4, 6144, 200064, scale=2.0, **_SIGMOID),
    "mixtral": _type(_EITHER, 8, 2, 4096, 32000),
    "nemotron_h": _type(f"{_V3_ROUTER} moe_latent_size", 8, 2, 4096, 131072, **_SIGMOID),
    "olmoe": _type(f"{_EITHER} norm_topk_prob", 64, 8, 2048, 50304, renormalize=False),
    "qwen2_moe": _type("num_experts norm_topk_prob", 60, 4, 2048, 151936, renormalize=False, shared=1),
    "qwen3_5_moe_text": _type("num_experts", 256, 8, 2048, 248320, shared=1),
    "qwen3_moe": _type(f"{_EITHER} norm_topk_prob", 128, 8, 2048, 151936, renormalize=False),
    "qwen3_next": _type("num_experts norm_topk_prob", 512, 10, 2048, 151936, shared=1),
    "qwen3_vl_moe_text": _type(_EITHER, 60, 4, 2048, 151936),
}

# These multimodal models override the `model_type` in their `text_config`. Other models respect it.
TEXT_TYPES = {
    "glm4v_moe": "glm4v_moe_text",
    "llama4": "llama4_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
DEFAULT_TEXT_TYPES = {"kimi_k25": "deepseek_v3"}

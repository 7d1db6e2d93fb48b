"""What each `model_type` means, as transformers' modelling code and config classes define it."""

from typing import Any, NamedTuple

# Each routing setting, and its spellings across config files. All spellings in one file must agree.
ROUTING_SPELLINGS = {
    "experts": (
        "n_routed_experts",
        "num_local_experts",
        "num_experts",
        "moe_num_experts",
        "ffn_config.moe_num_experts",
    ),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "ffn_config.moe_top_k"),
    "scoring": (
        "scoring_func",
        "moe_router_activation_func",
        "moe_router_activation",
        "expert_selection_fn",
        "score_func",
        "score_function",
    ),
    "biased": ("use_routing_bias", "use_expert_bias", "use_moe_router_bias", "moe_router_enable_expert_bias"),
    "method": ("topk_method",),
    "groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group",),
    "renormalize": ("norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"),
    "norm_order": ("ffn_config.moe_normalize_expert_weights",),
    "scale": (
        "routed_scaling_factor",
        "route_scale",
        "router_scaling_factor",
        "moe_routed_scaling_factor",
        "moe_router_scaling_factor",
    ),
    "softcap": ("moe_router_logit_softcapping",),
    "identity_experts": ("zero_expert_num",),
    "shared": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "hidden": ("hidden_size", "d_model"),
    "latent": ("moe_latent_size", "routed_expert_hidden_size"),
    "vocab": ("vocab_size",),
}
# These keys describe the dense layers in many models, so they count only in a model whose experts read them.
EXPERT_SPELLINGS = {
    "intermediate": (
        "moe_intermediate_size",
        "intermediate_size",
        "expert_ffn_hidden_size",
        "ffn_config.ffn_hidden_size",
    ),
    "shared_size": ("shared_intermediate_size",),
    "activation": ("hidden_act", "mlp_hidden_act", "activation_function", "ffn_config.ffn_act_fn.name"),
    "alpha": ("swiglu_alpha",),
    "limit": ("swiglu_limit",),
    "layer_limits": ("swiglu_limits", "expert_swiglu_limit_list"),
    "gate_cap": ("mlp_gate_softcap", "activation_situ_beta"),
    "up_cap": ("mlp_up_softcap", "activation_situ_linear_beta"),
}
SPELLINGS = ROUTING_SPELLINGS | EXPERT_SPELLINGS
_DEFAULTS = dict.fromkeys(SPELLINGS) | {
    "scoring": "softmax",
    "biased": False,
    "method": "greedy",
    "groups": 1,
    "top_groups": 1,
    "renormalize": True,
    "scale": 1.0,
    "softcap": 0.0,
    "shared": 0,
    "activation": "silu",
    # No config states the rest.
    "gated": True,
    "groups_by_two_best": False,
    "softmax_after_top_k": False,
    "sized_by_modality": False,
}


class ModelType(NamedTuple):
    """`keys` are the config keys that the model's code reads. `defaults` apply to omitted and unread settings."""

    keys: frozenset[str]
    defaults: dict[str, Any]


def _type(
    keys: str, experts: int | None, top_k: int | None, hidden: int, intermediate: int, vocab: int, **others: Any
) -> ModelType:
    sizes = {"experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate, "vocab": vocab}
    return ModelType(frozenset(f"hidden_size vocab_size {keys}".split()), _DEFAULTS | sizes | others)


# The keys that several types read.
_K = "num_experts_per_tok"
_EITHER = "num_local_experts num_experts"
_NARROW = "moe_intermediate_size hidden_act"  # the experts have a size of their own
_WIDE = "intermediate_size hidden_act"
_GROUPS = "n_group topk_group routed_scaling_factor"
_ROUTED = f"{_K} n_routed_experts num_local_experts"
_MIXTRAL = f"{_K} {_EITHER} {_WIDE}"
_GRANITE = f"{_K} num_local_experts {_WIDE}"
_GRANITE_SHARED = f"{_GRANITE} shared_intermediate_size"
_QWEN = f"{_K} num_experts norm_topk_prob {_NARROW}"
_QWEN3 = f"{_QWEN} num_local_experts"
_V2 = f"{_K} n_routed_experts num_experts n_shared_experts topk_method {_GROUPS} {_NARROW}"
_V3_ROUTER = f"{_ROUTED} norm_topk_prob {_GROUPS}"
_V3 = f"{_V3_ROUTER} n_shared_experts {_NARROW}"
_V3_CLAMPED = f"{_V3_ROUTER} n_shared_experts moe_intermediate_size swiglu_limit"
_V4 = f"{_ROUTED} scoring_func routed_scaling_factor moe_intermediate_size intermediate_size"
_SARVAM = f"{_V3} num_experts num_shared_experts"
_KIMI = f"{_QWEN3} {_GROUPS} num_experts_per_token num_expert_group moe_renormalize n_shared_experts num_shared_experts"
_KIMI_K3 = "routed_expert_hidden_size activation_situ_beta activation_situ_linear_beta"  # transformers lacks these
_ERNIE = f"{_K} moe_k num_experts moe_num_experts moe_num_shared_experts {_NARROW}"
_OSS = f"{_K} {_EITHER} intermediate_size swiglu_alpha swiglu_limit"
_INKLING = f"{_V4} route_scale mlp_gate_softcap mlp_up_softcap"
_LAYER_LIMITS = "swiglu_limits expert_swiglu_limit_list"
_DBRX = "d_model " + " ".join(key for keys in SPELLINGS.values() for key in keys if key.startswith("ffn_config."))

# The defaults that several types have.
_BIASED: dict[str, Any] = {"biased": True, "method": "noaux_tc"}
_SIGMOID = {"scoring": "sigmoid", **_BIASED}
_SHARED = {"shared": 1, **_SIGMOID}
_GROUPED = {"groups": 8, "top_groups": 4, "scale": 2.5}
_RAW: dict[str, Any] = {"renormalize": False}
_V2_RULE = {"groups": None, "top_groups": None, "shared": 2, **_RAW}
_OSS_GATE: dict[str, Any] = {"activation": "gpt_oss", "alpha": 1.702, "limit": 7.0}
_INKLING_RULE = {"scale": 8.0, "activation": "situ", "gate_cap": 4.0, "up_cap": 25.0, **_SIGMOID}
_RELU2: dict[str, Any] = {"activation": "relu2", "gated": False}

# The numbers are the default experts, top-k, hidden size, experts' intermediate size and vocabulary.
# fmt: off
MODEL_TYPES = {
    "afmoe": _type(f"{_K} num_experts route_scale num_shared_experts {_NARROW}",
                   64, 6, 2048, 1408, 200192, shared=2, **_SIGMOID),
    "aria_text": _type("moe_num_experts moe_topk moe_num_shared_experts intermediate_size",
                       8, 2, 4096, 4096, 32000, shared=2),
    "axk1": _type(_V3, 192, 8, 7168, 2048, 163840, **_GROUPED, **_SHARED),
    "axk2": _type(_V3, 128, 8, 2048, 512, 163840, groups=None, top_groups=None, scale=2.5, **_SHARED),
    "bailing_hybrid": _type(f"{_KIMI} {_LAYER_LIMITS}", 512, 8, 2560, 768, 157184, **_GROUPED, **_SHARED),
    "beam": _type(f"{_QWEN} {_GROUPS}", 256, 8, 5120, 2560, 151936, **_GROUPED, **_SIGMOID),
    "cohere2_moe": _type(f"{_K} num_experts expert_selection_fn norm_topk_prob num_shared_experts {_WIDE}",
                         8, 2, 8192, 22528, 256000, softmax_after_top_k=True),
    "dbrx": _type(_DBRX, 4, 1, 2048, 3584, 32000, norm_order=1),
    "deepseek_ocr2_text": _type(_V2, 64, None, 4096, 1407, 102400, **_V2_RULE),
    "deepseek_v2": _type(_V2, 64, None, 4096, 1407, 102400, **_V2_RULE),
    "deepseek_v3": _type(_V3, 256, 8, 7168, 2048, 129280, **_GROUPED, **_SHARED),
    "deepseek_v32": _type(f"{_V3} num_experts", 256, 8, 7168, 2048, 129280, **_GROUPED, **_SHARED),
    "deepseek_v4": _type(f"{_V4} hidden_act swiglu_limit",
                         256, 6, 4096, 2048, 129280, scoring="sqrtsoftplus", scale=1.5, shared=1, limit=10, **_BIASED),
    "dots1": _type(_V3, None, None, 4608, 1408, 152064, **_RAW, **_SIGMOID),
    "dots3_note_text": _type(_V3, 256, 8, 5120, 1536, 152064, **_SHARED),
    "ergo": _type(f"{_K} num_experts moe_routed_scaling_factor moe_intermediate_size",
                  256, 8, 8192, 4096, 262144, scale=8**0.5, **_RELU2, **_SHARED),
    "ernie4_5_moe": _type(_ERNIE, 64, 6, 2560, 1536, 103424, shared=2, **_BIASED),
    "ernie4_5_vl_moe_text": _type(_ERNIE, 64, 6, 2560, 1536, 103424, shared=2, sized_by_modality=True, **_BIASED),
    "exaone_moe": _type(f"{_QWEN} {_GROUPS} num_shared_experts", 64, 8, 4096, 1024, 102400, scale=2.5, **_SHARED),
    "flex_olmo": _type(f"{_MIXTRAL} norm_topk_prob", 7, 5, 4096, 11008, 100352, **_RAW),
    "flint": _type(_QWEN, 256, 6, 2048, 512, 150144, scoring="sigmoid", shared=1),
    "glm4_moe": _type(_V3, 128, 8, 4096, 1408, 151552, **_SHARED),
    "glm4_moe_lite": _type(_V3, 64, 4, 2048, 1536, 154880, scale=1.8, **_SHARED),
    "glm4v_moe_text": _type(_V3, 128, 8, 4096, 1408, 151424, **_SHARED),
    "glm5_next_text": _type(_V3_CLAMPED, 288, 8, 4096, 2048, 154880, scale=2.5, limit=10, **_SHARED),
    "glm_moe_dsa": _type(f"{_V3} num_experts", 256, 8, 6144, 2048, 154880, scale=2.5, **_SHARED),
    "gpt_oss": _type(_OSS, 128, 4, 2880, 2880, 201088, **_OSS_GATE),
    "granitemoe": _type(_GRANITE, 8, 2, 4096, 11008, 32000),
    "granitemoe_swa": _type(_GRANITE_SHARED, 8, 2, 4096, 11008, 32000, shared_size=0),
    "granitemoehybrid": _type(_GRANITE_SHARED, 8, 2, 4096, 11008, 32000, shared_size=1024),
    "granitemoeshared": _type(_GRANITE_SHARED, 8, 2, 4096, 11008, 32000, shared_size=0),
    "hunyuan_v1_moe": _type(f"{_MIXTRAL} moe_topk", 1, 1, 4096, 11008, 290943, shared=1),
    "hy_v3": _type(f"{_K} {_EITHER} router_scaling_factor num_shared_experts {_NARROW}",
                   192, 8, 4096, 1536, 120832, scale=2.826, **_SHARED),
    "hy_v4": _type(_V3_CLAMPED, 256, 8, 2816, 768, 120832, scale=2.827, limit=10, **_SHARED),
    "hy_v4_vl_text": _type(_V3_CLAMPED, 256, 8, 6144, 2048, 120832, scale=2.827, limit=10, **_SHARED),
    "inkling2_loop_text": _type(_INKLING, 128, 8, 2304, 1152, 201024, **_INKLING_RULE),
    "inkling2_text": _type(_INKLING, 384, 8, 4608, 2304, 201024, **_INKLING_RULE),
    "jamba": _type(_MIXTRAL, 16, 2, 4096, 14336, 65536, **_RAW),
    "jetmoe": _type(f"{_K} num_local_experts intermediate_size activation_function", 8, 2, 2048, 5632, 32000),
    "kimi_linear": _type(f"{_KIMI} {_KIMI_K3}", 256, 8, 2304, 1024, 163840, scale=2.446, **_SHARED),
    "laguna": _type(f"{_K} num_experts moe_routed_scaling_factor moe_router_logit_softcapping {_NARROW}",
                    256, 8, 2048, 512, 100352, **_SHARED),
    "lara_mini": _type(_QWEN, 128, 4, 1024, 512, 151936, shared=1),
    "lfm2_moe": _type(f"{_K} num_experts norm_topk_prob routed_scaling_factor use_expert_bias moe_intermediate_size",
                      32, 4, 2048, 1792, 65536, **_SIGMOID),
    "llama4_text": _type(_GRANITE, 16, 1, 5120, 8192, 202048, scoring="sigmoid", shared=1, **_RAW),
    "longcat_flash": _type(f"{_ROUTED} moe_topk routed_scaling_factor zero_expert_num expert_ffn_hidden_size {_NARROW}",
                           512, 12, 6144, 2048, 131072, scale=6.0, identity_experts=256, **_RAW, **_BIASED),
    "mellum": _type(_QWEN3, 64, 8, 2304, 896, 98304),
    "mimo_v2_flash": _type(f"{_V3_ROUTER} {_NARROW}", 256, 8, 4096, 2048, 152576, **_SIGMOID),
    "minicpm5_moe": _type(_V3, 160, 16, 2048, 512, 130560, scale=3.66, **_SHARED),
    "minimax": _type(_MIXTRAL, 8, 2, 4096, 14336, 32000),
    "minimax_m2": _type(_MIXTRAL, 256, 8, 3072, 1536, 200064, **_SIGMOID),
    "minimax_m3_vl_text": _type(f"{_OSS} routed_scaling_factor",
                                128, 4, 6144, 3072, 200064, scale=2.0, **_OSS_GATE, **_SHARED),
    "mistral4": _type(_V3, 128, 4, 4096, 2048, 131072, shared=1, groups_by_two_best=True),
    "mistral_large4_text": _type(f"{_ROUTED} num_experts {_GROUPS} n_shared_experts {_NARROW}",
                                 128, 4, 6144, 6144, 204800, shared=1, groups_by_two_best=True),
    "mixtral": _type(_MIXTRAL, 8, 2, 4096, 14336, 32000),
    "nemotron_h": _type(f"{_V3_ROUTER} moe_latent_size moe_intermediate_size mlp_hidden_act",
                        8, 2, 4096, 7688, 131072, **_RELU2, **_SHARED),
    "olmoe": _type(f"{_MIXTRAL} norm_topk_prob", 64, 8, 2048, 2048, 50304, **_RAW),
    "openai_privacy_filter": _type(_OSS, 128, 4, 640, 640, 200064, **_OSS_GATE),
    "param2moe": _type(_SARVAM, 64, 6, 2048, 2048, 128000, scale=2.5, shared=2, **_SIGMOID),
    "qwen2_moe": _type(_QWEN, 60, 4, 2048, 1408, 151936, shared=1, **_RAW),
    "qwen3_5_moe_text": _type(f"{_K} num_experts {_NARROW}", 256, 8, 2048, 512, 248320, shared=1),
    "qwen3_moe": _type(_QWEN3, 128, 8, 2048, 768, 151936, **_RAW),
    "qwen3_next": _type(_QWEN, 512, 10, 2048, 512, 151936, shared=1),
    "qwen3_omni_moe_talker_text": _type(_QWEN3, 128, 8, 1024, 384, 3072, shared=1, **_RAW),
    "qwen3_omni_moe_text": _type(_QWEN, 128, 8, 2048, 768, 3584),
    "qwen3_vl_moe_text": _type(f"{_K} {_EITHER} {_NARROW}", 60, 4, 2048, 1408, 151936),
    "qwen4_exp_text": _type(_QWEN, 512, 10, 2048, 512, 248320, shared=1),
    "qwen4_moe_text": _type(_QWEN, 512, 10, 2048, 512, 248320, shared=1),
    "sarvam_mla": _type(_SARVAM, 128, 8, 4096, 2048, 262144, scale=2.5, **_SHARED),
    "sarvam_moe": _type(_SARVAM, 128, 6, 4096, 1024, 262144, scale=2.5, **_SHARED),
    "solar_open": _type(_V3, 128, 8, 4096, 1280, 196608, **_SHARED),
    "step3p5": _type(f"{_ROUTED} moe_num_experts moe_top_k moe_router_scaling_factor moe_intermediate_size "
                     "swiglu_limits", 288, 8, 4096, 1280, 128815, **_SHARED),
    "unlimited_ocr_text": _type(_V2, 64, 6, 1280, 896, 129280, shared=2, **_RAW),
}
# fmt: on

# Checkpoints that ship their own code, for a model that transformers implements under another type.
_MINIMAX_01 = _type(f"{_MIXTRAL} shared_intermediate_size", 8, 2, 4096, 14336, 32000, shared_size=0)
ALIASES = {"kimi_k2": MODEL_TYPES["deepseek_v3"], "minimax_m1": _MINIMAX_01, "minimax_text_01": _MINIMAX_01}
MODEL_TYPES |= ALIASES

_CAPACITY = "drops the tokens that exceed an expert's capacity, so one token's routing depends on the others"
_EXPERT_SCALE = "multiplies each weight by a learned scale of its expert"
_LOGIT_BIAS = "adds its selection bias to the logits, and not to the sigmoid scores"
_BY_DATASET = "has no router, and takes any expert from the index of the dataset"
# The types whose routing `topk_route` cannot express, and what each does instead.
REFUSED_TYPES = {
    "diffusion_gemma_text": _EXPERT_SCALE,
    "doge": "finds its experts by product keys, from two sets of logits",
    "dots3_note_vision_encoder": "has a different number of experts in each layer",
    "gemma4_text": _EXPERT_SCALE,
    "inkling_text": "scores its shared experts too, and renormalises them together with the routed ones",
    "kolibri1": _LOGIT_BIAS,
    "kolibri1_1": _LOGIT_BIAS,
    "muse_spark_text": "multiplies its logits by output_multiplier before the sigmoid",
    "nllb-moe": _CAPACITY,
    "phimoe": "uses SparseMixer, which takes a separate softmax for each chosen expert, over the logits close to it",
    "switch_transformers": _CAPACITY,
    "vitpose": _BY_DATASET,
    "vitpose_backbone": _BY_DATASET,
    "zaya": "has one more logit than experts, with which a token skips them",
}
# These types are dense unless the field is true.
MOE_SWITCHES = {"doge": "is_moe", "gemma4_text": "enable_moe_block"}

# Multimodal types that fix the type of the config inside them, whatever that config says.
# fmt: off
_NAMED_AFTER_THEIR_TEXT = (
    "aria", "deepseek_ocr2", "diffusion_gemma", "dots3_note", "ernie4_5_vl_moe", "gemma4", "glm4v_moe", "glm5_next",
    "hy_v4_vl", "inkling2", "inkling2_loop", "llama4", "minimax_m3_vl", "mistral_large4", "muse_spark", "qwen3_5_moe",
    "qwen3_vl_moe", "qwen4_exp", "qwen4_moe", "unlimited_ocr",
)
# fmt: on
TEXT_TYPES = {outer: f"{outer}_text" for outer in _NAMED_AFTER_THEIR_TEXT} | {
    "inkling_mm_model": "inkling_text",
    "qwen3_omni_moe": "qwen3_omni_moe_thinker",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe_text",
    "step3p7": "step3p5",
}
# Multimodal types that respect the inner `model_type`, and the one that they assume without it.
DEFAULT_TEXT_TYPES = {"kimi_k25": "deepseek_v3", "nemo_speechlm": "nemotron_h", "nemotron_h_omni": "nemotron_h"}
# Multimodal types whose language model's fields may be at the top level.
FLAT_TYPES = {"dots3_note", "glm5_next"}

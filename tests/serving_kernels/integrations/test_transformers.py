"""Small models of transformers' own, with our experts and with their eager ones."""

import copy

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from serving_kernels.integrations.transformers import register
from serving_kernels.moe.experts import FP8
from tests.support import DEVICE

COMMON = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
COMMON |= {"vocab_size": 50, "num_experts_per_tok": 2, "intermediate_size": 24, "pad_token_id": 0}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "deepseek_v3": {
        "n_routed_experts": 4, "moe_intermediate_size": 24, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0,
        "q_lora_rank": 8, "kv_lora_rank": 8,
    },
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}  # fmt: skip


def model_of(model_type, **changes):
    """Its experts are scaled to outweigh the residual, so that the logits depend on them."""
    config = transformers.AutoConfig.for_model(model_type, **COMMON | MODELS[model_type] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    size = (4 if model_type == "gpt_oss" else 1) * config.hidden_size**-0.5
    for name, parameter in model.model.layers[0].mlp.experts.named_parameters():
        parameter.data.normal_(std=1 if "bias" in name else size)
    return model.to(DEVICE).eval()


def logits_of(model, implementation):
    model.set_experts_implementation(implementation)
    with torch.inference_mode():
        return model(torch.arange(1, 7, device=DEVICE).view(2, 3)).logits.float()


def assert_near(got, expected, share):
    torch.testing.assert_close(got, expected, rtol=0, atol=share * expected.abs().max().item())


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [*((name, {}) for name in MODELS), ("mixtral", {"hidden_act": "gelu_pytorch_tanh"})],
    ids=str,
)
def test_a_model_gives_the_logits_of_its_eager_experts(model_type, changes):
    model = model_of(model_type, **changes)
    expected, weights = logits_of(model, "eager"), copy.deepcopy(model.state_dict())
    assert_near(logits_of(model, register(backend="triton")), expected, 0.02)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_transposed_weights_are_moved_only_once_and_still_save(tmp_path):
    model = model_of("gpt_oss")
    first, weight = logits_of(model, register()), model.model.layers[0].mlp.experts.gate_up_proj
    address = weight.data_ptr()
    assert torch.equal(logits_of(model, register()), first)
    assert (weight.data_ptr(), weight.is_inference()) == (address, False)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=register())
    assert torch.equal(loaded.model.layers[0].mlp.experts.gate_up_proj, weight.cpu())


def in_fp8(model, **options):
    """A copy with transformers' fp8 experts. `model` gets the same weights, since those run only on a GPU."""
    quantized, plain = copy.deepcopy(model), model.model.layers[0].mlp.experts
    others = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    replace_with_fp8_linear(quantized, others, transformers.FineGrainedFP8Config(**options))
    experts = quantized.model.layers[0].mlp.experts.to_empty(device=DEVICE)
    for name in ("gate_up_proj", "down_proj"):
        weight, scales = getattr(plain, name).data, getattr(experts, f"{name}_scale_inv").data
        scales.copy_(2.0 ** torch.randint(-10, -7, scales.shape))
        values = getattr(experts, name).data.copy_((512 * weight).to(FP8))
        blocks = values.float().unflatten(2, (scales.shape[2], -1)).unflatten(1, (scales.shape[1], -1))
        weight.copy_((blocks * scales[:, :, None, :, None]).view_as(weight))
    return quantized.eval()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_an_fp8_model_gives_the_logits_of_its_dequantised_experts(model_type):
    model = model_of(model_type, hidden_size=128, moe_intermediate_size=128)
    quantized = in_fp8(model)
    assert_near(logits_of(quantized, register(backend="triton")), logits_of(model, "eager"), 0.08)


def with_other_limit():
    model = model_of("gpt_oss")
    model.model.layers[0].mlp.experts.limit = 10
    return model


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: model_of("mixtral", hidden_act="relu"), "the activation of MixtralExperts is none of"),
        (with_other_limit, "the activation of GptOssExperts is none of"),
        (lambda: in_fp8(model_of("mixtral"), activation_scheme="static"), "has static activation scales"),
        (lambda: in_fp8(model_of("mixtral"), weight_block_size=(64, 64)), r"has scales for blocks of \(64, 64\)"),
    ],
)
def test_what_the_kernels_cannot_compute_is_refused(build, said):
    with pytest.raises(NotImplementedError, match=said):
        logits_of(build(), register())


def test_training_is_refused():
    model = model_of("mixtral").train()
    model.set_experts_implementation(register())
    with pytest.raises(RuntimeError, match="computes no gradients"):
        model(torch.ones(1, 2, dtype=torch.int64, device=DEVICE))

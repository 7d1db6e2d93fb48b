import pytest
import torch

from workbench.declaring import device


@pytest.fixture(scope="package")
def moe():
    """A tiny Qwen3-MoE with random weights, and a function that generates four tokens for two prompts."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=64, hidden_size=32, moe_intermediate_size=16, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, head_dim=16, num_experts=8, num_experts_per_tok=2, norm_topk_prob=True,
    )  # fmt: skip
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(config).eval().to(device())
    prompts = torch.randint(64, (2, 5), device=device())
    return model, lambda: model.generate(prompts, max_new_tokens=4, do_sample=False)

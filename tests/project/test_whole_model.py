"""`measure_whole_model`, on a model that suits any machine."""

import pytest
import torch

from scripts import measure_whole_model as script
from serving_kernels.integrations import transformers as integration
from tests.support import DEVICE

TINY = script.QWEN3_30B | {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 16, "vocab_size": 64}


@pytest.fixture(scope="module")
def model():
    return script.random_model(TINY | {"num_attention_heads": 4, "head_dim": 16}, 2, DEVICE)


def test_every_step_is_timed_with_every_implementation(model):
    rows = script.rows_of(model, prompt=24, context=8, batches=[1], rounds=1)
    assert [(row["Step"], row["Experts used per layer"]) for row in rows] == [
        ("prefill of 24 tokens", 16),
        ("decoding, batch 1", 8),
    ]
    assert all(float(row[f"`{name}`, ms"]) > 0 for row in rows for name in ["serving_kernels", *script.RIVALS])


def test_wrong_experts_are_not_timed(model, monkeypatch):
    ours = integration.register()
    monkeypatch.setattr(integration, "fused_experts", lambda hidden, *_, **__: torch.ones_like(hidden))
    with pytest.raises(SystemExit, match="the logits of grouped_mm and serving_kernels differ"):
        script.row_of(model, "prefill", script.prefill(model, 8), ours, graphed=False, rounds=1)

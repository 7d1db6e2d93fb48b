"""Time a model of Qwen3-30B-A3B's shape with our experts and with transformers' own. Needs an 80 GB GPU.

The weights are random. `--layers` makes the model smaller.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from scripts._measuring import report, require_gpu
from serving_kernels.integrations.transformers import register
from workbench.common import capture, interleaved

QWEN3_30B: dict[str, Any] = {
    "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
}  # fmt: skip
RIVALS = ["grouped_mm", "batched_mm"]
PROMPT, CONTEXT, BATCHES, ROUNDS = 4096, 512, [1, 32], 11
# Rounding changes a few tokens' experts in each layer, so the logits of two right implementations differ by this much.
MAX_ERROR = 0.25

Step = Callable[[], Tensor]


class FixedCache:
    """A key-value cache of random values whose last position every step overwrites, so that each replay is the same."""

    def __init__(self, config: Any, batch: int, length: int, device: torch.device) -> None:
        shape = config.num_hidden_layers, 2, batch, config.num_key_value_heads, length, config.head_dim
        self._layers, self._length = torch.randn(shape, dtype=torch.bfloat16, device=device), length

    def get_seq_length(self, layer: int = 0) -> int:
        return self._length - 1

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self._layers[layer]
        all_keys[:, :, -1:], all_values[:, :, -1:] = keys, values
        return all_keys, all_values


def random_model(shape: dict[str, Any], layers: int, device: str) -> Any:
    with torch.device(device):
        config = Qwen3MoeConfig(**shape, num_hidden_layers=layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    # With small embeddings, attention would make all tokens alike, and they would choose the same few experts.
    model.get_input_embeddings().weight.normal_()
    return model


def prefill(model: Any, length: int) -> Step:
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    return lambda: model(tokens, use_cache=False, logits_to_keep=min(length, 64)).logits


def decoding(model: Any, batch: int, context: int) -> Step:
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    # transformers takes a 4-D mask as it is, and so asks nothing of the GPU.
    mask = torch.ones(batch, 1, 1, context, dtype=torch.bool, device=model.device)
    positions, cache = torch.full_like(tokens, context - 1), FixedCache(model.config, batch, context, model.device)
    return lambda: model(tokens, mask, positions, cache).logits  # the cache's keyword differs between releases


@contextlib.contextmanager
def counting_experts(model: Any) -> Iterator[list[int]]:
    """Yields a list that gets the number of experts that each layer uses."""
    counts: list[int] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hook = layer.mlp.experts.register_forward_pre_hook(lambda _, args: counts.append(len(args[1].unique())))
            hooks.enter_context(hook)
        yield counts


def row_of(model: Any, title: str, step: Step, ours: str, graphed: bool, rounds: int) -> dict[str, Any]:
    """Each rival must give our logits. One that runs out of memory is left out."""
    model.set_experts_implementation(ours)
    with counting_experts(model) as used:
        expected = step().float()
    runs: dict[str, Callable[[], Any]] = {}
    for name in [ours, *RIVALS]:
        model.set_experts_implementation(name)
        with contextlib.suppress(torch.OutOfMemoryError):
            if not (error := float((step().float() - expected).norm() / expected.norm())) <= MAX_ERROR:
                raise SystemExit(f"{title}: the logits of {name} and {ours} differ by {error:.0%}")
            runs[name] = capture(step)[0].replay if graphed else step

    def milliseconds(name: str) -> float:
        model.set_experts_implementation(name)
        wait = torch.get_device_module(model.device).synchronize
        wait()
        start = time.perf_counter()
        runs[name]()
        wait()
        return 1000 * (time.perf_counter() - start)

    samples = interleaved([functools.partial(milliseconds, name) for name in runs], rounds)
    times = dict(zip(runs, map(statistics.median, samples), strict=True))
    cells = {f"`{name}`, ms": f"{times[name]:.2f}" if name in times else "out of memory" for name in [ours, *RIVALS]}
    gain = min(times[name] for name in RIVALS if name in times) / times[ours]
    return {"Step": title, "Experts used per layer": round(statistics.mean(used)), **cells, "Ratio": f"**{gain:.2f}x**"}


def rows_of(model: Any, prompt: int, context: int, batches: list[int], rounds: int) -> list[dict[str, Any]]:
    measure = functools.partial(row_of, model, ours=register(), rounds=rounds)
    rows = [measure(f"prefill of {prompt:,} tokens", prefill(model, prompt), graphed=False)]
    for batch in batches:
        step = decoding(model, batch, context)
        rows.append(measure(f"decoding, batch {batch}", step, graphed=model.device.type == "cuda"))
    return rows


def main(layers: int = 48) -> None:
    require_gpu()
    torch.manual_seed(0)
    rows = rows_of(random_model(QWEN3_30B, layers, "cuda"), PROMPT, CONTEXT, BATCHES, ROUNDS)
    report(rows, remark=f"The model has {layers} layers. Decoding is in a CUDA graph, at {CONTEXT} tokens of context.")


if __name__ == "__main__":
    typer.run(main)

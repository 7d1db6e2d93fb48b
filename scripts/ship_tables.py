"""Sweep the built-in ops on this GPU. Write the tables that ship with them, and the sweeps that the tuner shows."""

from typing import Any

import torch

import workbench as wb
from scripts._paths import RECORDED
from serving_kernels.tooling import shipped_tables
from workbench.model_shapes import cases_of
from workbench.storage import save

# Besides each op's own cases, those whose best config differs from that of their neighbours.
MORE_CASES: dict[str, list[dict[str, Any]]] = {
    "topk_route": [
        {"post": "none", "dtype": torch.bfloat16},
        {"post": "none", "dtype": torch.bfloat16, "model": "gpt-oss-120b", "tokens": [1, 64, 512, 4096, 16384]},
        {"post": "none", "model": ["deepseek-v3", "kimi-k2", "qwen3"], "tokens": [8192]},
        {"post": "none", "model": "deepseek-v3", "tokens": [65536]},
        {"post": "none", "model": ["glm-5", "gpt-oss-120b", "mixtral"], "tokens": [1, 64, 512, 1024, 4096, 16384]},
        {"post": "none", "model": ["deepseek-v3", "kimi-k2", "qwen3", "qwen3-next"], "tokens": [1024]},
        # These replace the skewed cases' entries: even routing reaches more counters from each block.
        {"post": "map+mask+count", "values": "normal", "tokens": [512, 4096, 16384]},
    ],
    "topk_postprocess": [
        {"tokens": [128, 1024]},
        {"tokens": [32768, 65536]},
        {"top_k": 4, "tokens": [1, 64, 128, 512, 1024, 4096, 16384, 65536]},
    ],
    "align_blocks": [{"tokens": [2048]}, {"top_k": 4, "tokens": [1, 64, 512, 4096, 8192, 16384]}],
    "permute": [{"model": "qwen3"}, {"hidden": 4096, "experts": 128, "top_k": 4}],
    "sum_reduce": [{"tokens": [128]}],
    "fused_experts": [{"tokens": [1024]}],
    "fused_reduce": [{"model": "qwen3"}],
    "apply_bitmask": [{"vocab": 49152, "rows": [1, 4, 64, 512]}, {"rows": [4]}],
}


def ship_op(name: str, budget: float) -> None:
    """`budget` is the seconds to search. The rest of a sweep, which confirms and checks the winners, comes on top."""
    op, sweeps = wb.ops[name], []
    selections = [{}, *MORE_CASES.get(name, [])]
    sizes = [len(cases_of(op, [], selection)) for selection in selections]
    for selection, size in zip(selections, sizes, strict=True):
        sweeps.append(wb.sweep(op, budget=min(budget * size / sum(sizes), 1e9), **selection))
        print(
            sweeps[-1],
            sweeps[-1].export(shipped_tables[name] / f"{sweeps[-1].machine.arch}.json"),
            sep="\n",
            flush=True,
        )
    save(sweeps, RECORDED / f"sweep_{name}.json")

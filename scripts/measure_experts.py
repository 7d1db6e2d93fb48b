"""Time `fused_experts` beside SGLang after `tune-moe`, and beside DeepGEMM's products. Needs a GPU and both."""

import functools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import serving_kernels as sk
import workbench as wb
from scripts._measuring import report, require_gpu
from scripts._sglang_tables import h200_tables_where_missing
from serving_kernels.tooling import cdiv
from workbench.common import interleaved, paired_ratio
from workbench.declaring import make_inputs
from workbench.timing import ROUNDS, GraphTimer

OP = wb.ops["fused_experts"]
# Each layer as `engine_moe` takes it, and as a case of the op.
LAYERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Qwen3-30B-A3B, bf16": ({"model": "qwen3-30b-a3b"}, {}),
    "Qwen3-30B-A3B, fp8": ({"model": "qwen3-30b-a3b", "dtype": "fp8"}, {"format": "fp8"}),
    "DeepSeek-V3 on 8 ranks, fp8": (
        {"model": "deepseek-v3", "tp": 8, "fused_shared": False},
        {"format": "fp8", "experts": 256, "hidden": 7168, "intermediate": 256},
    ),
}
SIZES = [1, 16, 64, 256, 4096]
SEARCH_SECONDS = 55  # a little more for each size than `tune-moe` takes by default
_DEEPGEMM_BLOCK = 128


def deepgemm_products(experts: sk.Experts, ids: Tensor) -> Callable[..., None]:
    """The two products alone, on random rows that are already sorted by expert, padded and quantised."""
    import deep_gemm

    counts = ids.flatten().bincount(minlength=experts.num_experts).tolist()
    padded = [expert for expert, count in enumerate(counts) for _ in range(cdiv(count, _DEEPGEMM_BLOCK))]
    owners = torch.tensor(padded, dtype=torch.int32, device=ids.device).repeat_interleave(_DEEPGEMM_BLOCK)

    def product(weights: Tensor, scales: Tensor | None) -> Callable[[], None]:
        rows = torch.randn(len(owners), weights.shape[2], device=ids.device).to(weights.dtype)
        out = rows.new_empty(len(owners), weights.shape[1], dtype=torch.bfloat16)
        if scales is None:
            return functools.partial(deep_gemm.m_grouped_bf16_gemm_nt_contiguous, rows, weights, out, owners)
        row_scales = scales.new_ones(scales.shape[2], len(owners)).T  # column-major, or DeepGEMM would copy them
        operands = (rows, row_scales), (weights, scales), out, owners
        return functools.partial(deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous, *operands)

    products = product(experts.gate_up, experts.gate_up_scale), product(experts.down, experts.down_scale)

    def both(**_: Any) -> None:
        for run in products:
            run()

    return both


def tuned_sglang(layer: dict[str, Any]) -> tuple[Callable[..., Tensor], wb.Sweep]:
    """Run `tune-moe`, and return the layer with its winners."""
    with h200_tables_where_missing(), tempfile.TemporaryDirectory() as folder:
        sweep = wb.tune_moe("sglang", out=folder, tokens=SIZES, budget=SEARCH_SECONDS, **layer).sweep
        impl = wb.engine_moe("sglang", **layer)
    configs = {trial.case["tokens"]: trial.config for trial in sweep.best}
    return lambda shared, out, **given: impl.function(**given, **configs[len(out)]), sweep


def row_of(case: dict[str, Any], tokens: int, tuned: Callable[..., Tensor], sweep: wb.Sweep) -> dict[str, Any]:
    timer = GraphTimer(functools.partial(make_inputs, OP, case | {"tokens": tokens}), "cold", producer=OP.producer)
    launchers = {"ours": OP["auto"].function, "SGLang, shipped": OP["sglang triton"].function, "SGLang, tuned": tuned}
    if tokens == max(SIZES):
        launchers["DeepGEMM"] = deepgemm_products(timer.sets[0]["experts"], timer.sets[0]["ids"])
    ours, *rivals = interleaved([timer.chain_sampler(launch) for launch in launchers.values()], ROUNDS)
    named = zip(list(launchers)[1:], rivals, strict=True)
    ratios = {f"Over {name}": f"{paired_ratio(samples, ours).value:.2f}x" for name, samples in named}
    tried = sum(trial.case["tokens"] == tokens and trial.us is not None for trial in sweep.trials)
    row = {"tokens": tokens, "us": f"{statistics.median(ours):.1f}", "SGLang's configs timed": tried} | ratios
    return row | {"Over DeepGEMM": ratios.get("Over DeepGEMM", "")}


if __name__ == "__main__":
    require_gpu()
    rows = []
    for title, (layer, case) in LAYERS.items():
        tuned, sweep = tuned_sglang(layer)
        rows += [{"Layer": title} | row_of(case, tokens, tuned, sweep) for tokens in SIZES]
    report(rows)

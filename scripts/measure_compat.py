"""Time each stand-in of `serving_kernels.compat` beside the real function, where that is installed. Needs a GPU."""

import functools
import importlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import workbench as wb
from scripts._measuring import report, require_gpu
from serving_kernels import compat
from workbench.builtin_ops.align_blocks import align_blocks
from workbench.common import interleaved, paired_ratio
from workbench.timing import GraphTimer

Inputs = dict[str, Any]

COLUMNS = ["Function", "Rows", "GPU us", "Real GPU us", "Speed-up", "Host us", "Real host us"]
SIZES = [8, 4096]
MASKED_ROWS = {8: 8, 4096: 256}  # a prefill samples one token for each request
ROUNDS, CAPTURES = 11, 2
EXPERTS, TOP_K, HIDDEN, VOCAB, BLOCK_SIZE = 256, 8, 7168, 151936, 64
GROUPS: Inputs = {
    "topk": TOP_K,
    "renormalize": True,
    "num_expert_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


def summing(tokens: int, **options: Any) -> Inputs:
    x = torch.randn(tokens, TOP_K, HIDDEN, dtype=torch.bfloat16)
    return {"input_tensor": x, "output_tensor": x.new_empty(tokens, HIDDEN), **options}


def routing_into(tokens: int, biased: bool = False) -> Inputs:
    return {
        "topk_weights": torch.empty(tokens, TOP_K),
        "topk_ids": torch.empty(tokens, TOP_K, dtype=torch.int32),
        "gating_output": torch.randn(tokens, EXPERTS),
        "renormalize": True,
        "correction_bias": 0.1 * torch.randn(EXPERTS) if biased else None,
    }


def gating(tokens: int) -> Inputs:
    return {"scores": torch.randn(tokens, EXPERTS), "bias": 0.1 * torch.randn(EXPERTS), **GROUPS}


def routing(tokens: int, bias: str = "", **options: Any) -> Inputs:
    biases = {bias: 0.1 * torch.randn(EXPERTS)} if bias else {}
    return {"hidden_states": torch.empty(tokens, 1), "gating_output": torch.randn(tokens, EXPERTS), **biases, **options}


def aligning(tokens: int) -> Inputs:
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int()
    return {"topk_ids": ids, "block_size": BLOCK_SIZE, "num_experts": EXPERTS}


def masking(tokens: int) -> Inputs:
    inputs = wb.ops["apply_bitmask"].inputs(MASKED_ROWS[tokens], vocab=VOCAB)
    return {"logits": inputs["logits"], "bitmask": inputs["bitmask"]}


_SGLANG, _VLLM = "sglang.srt.layers.moe", "vllm.model_executor.layers.fused_moe"
# The stand-in, the real one's module, its inputs, and the state of L2, as in the benchmark of the op behind it.
CASES: list[tuple[Callable[..., Any], str, Callable[[int], Inputs], str]] = [
    (compat.sgl_kernel.moe_sum_reduce, "sgl_kernel", functools.partial(summing, routed_scaling_factor=2.5), "cold"),
    (compat.sgl_kernel.moe_sum, "sgl_kernel", summing, "cold"),
    (compat.sgl_kernel.topk_softmax, "sgl_kernel", routing_into, "warm"),
    (compat.sgl_kernel.topk_sigmoid, "sgl_kernel", functools.partial(routing_into, biased=True), "warm"),
    (compat.sgl_kernel.apply_token_bitmask_inplace_cuda, "sgl_kernel", masking, "cold"),
    (compat.sglang.moe_fused_gate, "sglang.kernels.ops.moe.moe_fused_gate", gating, "warm"),
    (
        compat.sglang.biased_grouped_topk,
        f"{_SGLANG}.topk",
        functools.partial(routing, bias="correction_bias", **GROUPS),
        "warm",
    ),
    (compat.sglang.moe_align_block_size, f"{_SGLANG}.moe_runner.triton_utils.moe_align_block_size", aligning, "warm"),
    (
        compat.vllm.grouped_topk,
        f"{_VLLM}.router.grouped_topk_router",
        functools.partial(routing, bias="e_score_correction_bias", scoring_func="sigmoid", **GROUPS),
        "warm",
    ),
    (
        compat.vllm.fused_topk,
        f"{_VLLM}.router.fused_topk_router",
        functools.partial(routing, topk=TOP_K, renormalize=True),
        "warm",
    ),
    (compat.vllm.moe_align_block_size, f"{_VLLM}.moe_align_block_size", aligning, "warm"),
    (compat.xgrammar.apply_token_bitmask_inplace, "xgrammar", masking, "cold"),
]


def installed(module: str, name: str) -> Callable[..., Any] | None:
    try:
        return vars(importlib.import_module(module)).get(name)
    except ImportError:
        return None


def sgl_kernel_align(topk_ids: torch.Tensor, block_size: int, num_experts: int) -> None:
    """The kernel that SGLang's function calls for all but the smallest batches, with the buffers that it is given."""
    align_blocks["sgl_kernel"].function(topk_ids, num_experts, block_size)


def timer_for(make: Callable[[int], Inputs], tokens: int, cache: str) -> GraphTimer:
    with torch.device("cuda"):
        return GraphTimer(lambda _: make(tokens), cache, updated=["logits"] if make is masking else [])


def rows_of(shim: Callable[..., Any], module: str, make: Callable[[int], Inputs], cache: str) -> Iterator[Inputs]:
    title, real = f"`{shim.__module__.rpartition('.')[2]}.{shim.__name__}`", installed(module, shim.__name__)
    if real is None and shim is compat.sglang.moe_align_block_size and installed("sgl_kernel", shim.__name__):
        title, real = f"{title}, beside `sgl_kernel`'s", sgl_kernel_align
    functions = [shim] if real is None else [shim, real]
    for tokens in SIZES:
        graph_timer = timer_for(make, tokens, cache)
        samples = interleaved([graph_timer.sampler(function, CAPTURES) for function in functions], ROUNDS)
        gpu = [f"{statistics.median(us):.1f}" for us in samples]
        host = [f"{graph_timer.host_time(function):.1f}" for function in functions]
        if real is None:
            cells = [*gpu, "", "", *host, ""]
        else:
            ratio = paired_ratio(samples[1], samples[0])
            cells = [*gpu, f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})", *host]
        yield dict(zip(COLUMNS, [title, MASKED_ROWS[tokens] if make is masking else tokens, *cells], strict=True))


if __name__ == "__main__":
    require_gpu()
    report([row for case in CASES for row in rows_of(*case)])

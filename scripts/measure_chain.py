"""Whether the time in a chain predicts what a kernel is worth in a whole captured step. Needs a GPU."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import workbench as wb
from scripts._measuring import report, require_gpu
from workbench.common import interleaved
from workbench.declaring import completed, make_inputs
from workbench.timing import GraphTimer

# A layer has DeepSeek-V3's sizes on eight ranks, and reads the weights of eight experts.
LAYERS, HIDDEN, EXPERTS, TOP_K, INTERMEDIATE = 12, 7168, 256, 8, 256
ROUNDS, CAPTURES = 61, 3
PEERS = {"topk_route": "sglang triton", "align_blocks": "sgl_kernel", "sum_reduce": "sgl_kernel"}
ROUTING: dict[str, Any] = {"model": "deepseek-v3", "post": "none"}

Kernels = dict[str, Callable[..., Any]]


def layer_weights() -> list[torch.Tensor]:
    shapes = (EXPERTS, HIDDEN), (TOP_K * 2 * INTERMEDIATE, HIDDEN), (TOP_K, INTERMEDIATE, HIDDEN)
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") / HIDDEN**0.5 for shape in shapes]


def step(kernels: Kernels, layers: list[list[torch.Tensor]], routing: dict[str, Any], hidden: torch.Tensor) -> None:
    """The layers' kernels in their real order. Every token uses the same experts, whatever the router says."""
    for gate, gate_up, down in layers:
        x = F.rms_norm(hidden, (HIDDEN,))
        ids = kernels["topk_route"](**routing | {"logits": torch.mm(x, gate.T, out_dtype=torch.float32)}).ids
        kernels["align_blocks"](ids, EXPERTS, 64)
        gated, up = (x @ gate_up.T).view(len(x), TOP_K, 2, INTERMEDIATE).unbind(2)
        slots = x.new_empty(len(x), TOP_K, HIDDEN)
        torch.bmm((F.silu(gated) * up).transpose(0, 1), down, out=slots.transpose(0, 1))
        kernels["sum_reduce"](slots, x, 1.0)
        hidden = hidden + x


def saved_in_a_step(tokens: int, layers: list[list[torch.Tensor]]) -> dict[str, list[float]]:
    """Each round's microseconds per layer, that a step of peers saves when one op becomes ours."""
    route = wb.ops["topk_route"]
    routing = make_inputs(route, completed(route.inputs, ROUTING | {"tokens": tokens}))
    peers = {name: wb.ops[name][peer].function for name, peer in PEERS.items()}
    variants = [peers, *(peers | {name: wb.ops[name]["auto"].function} for name in PEERS)]
    timer = GraphTimer(lambda _: {"hidden": torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")}, "warm")
    timer.calls = 2
    samplers = [timer.sampler(functools.partial(step, kernels, layers, routing), CAPTURES) for kernels in variants]
    before, *afters = interleaved(samplers, ROUNDS)
    return {
        name: [(old - new) / LAYERS for old, new in zip(before, after, strict=True)]
        for name, after in zip(PEERS, afters, strict=True)
    }


def main() -> None:
    require_gpu()
    layers, rows = [layer_weights() for _ in range(LAYERS)], []
    for tokens in (1, 64):
        for name, savings in saved_in_a_step(tokens, layers).items():
            op = wb.ops[name]
            case = {"topk_route": ROUTING, "sum_reduce": {"hidden": HIDDEN}}.get(name, {})
            frame = wb.bench(op[PEERS[name]], op["auto"], peers=False, isolate=False, tokens=tokens, **case).frame
            chain, repeated = (
                frame[column].iloc[0] - frame[column].iloc[1] for column in ("chain_us", f"{op.cache}_us")
            )
            low, middle, high = statistics.quantiles(savings)
            rows.append({
                "Op": f"`{name}`", "tokens": tokens, "In place of": PEERS[name],
                "In the step": f"{middle:.2f} [{low:.2f}, {high:.2f}]",
                "In a chain": f"{chain:.2f}", "Back to back": f"{repeated:.2f}",
            })  # fmt: skip
    report(rows, remark="Microseconds saved per call; for the step, the median [quartiles].")


if __name__ == "__main__":
    main()

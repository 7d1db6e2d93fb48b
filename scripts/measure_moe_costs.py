"""Ratios between two cases of one op, which `wb.bench` does not pair, and permute beside a plain copy. Needs a GPU."""

import statistics
from typing import Any

import torch

import workbench as wb
from scripts._measuring import report, require_gpu
from workbench.common import Sampler, interleaved, paired_ratio
from workbench.declaring import completed
from workbench.timing import GraphTimer, Timer, bytes_moved

SIZES = [1, 64, 512, 4096, 16384]
ROUNDS, CAPTURES = 21, 3


def sampler(op: wb.Op, **given: Any) -> Sampler:
    timer, case = Timer([op["auto"]]), completed(op.inputs, given)
    assert timer.check_case("auto", case, {}, thorough=False).status == "passed"
    return timer.graph_timer(case, op.cache).sampler(op["auto"].function, CAPTURES)


def ratios(title: str, fixed: dict[str, Any], change: dict[str, Any]) -> dict[str, str]:
    route, row = wb.ops["topk_route"], {"tokens": title}
    for tokens in SIZES:
        samplers = [sampler(route, tokens=tokens, **case) for case in (fixed | change, fixed)]
        row[str(tokens)] = f"{paired_ratio(*interleaved(samplers, ROUNDS)).value:.2f}"
    return row


def share_of_a_copy(tokens: int) -> dict[str, Any]:
    """The copy reads and writes as many bytes in all as permute does. The faster of two ways counts."""
    permute = wb.ops["permute"]
    with torch.device("cuda"):
        nbytes = bytes_moved(permute, permute.inputs(tokens))
    graph_timer = GraphTimer(
        lambda _: {name: torch.rand(nbytes // 8, device="cuda") for name in ("source", "out")}, "cold"
    )
    copies = [lambda source, out: out.copy_(source), lambda source, out: torch.neg(source, out=out)]
    samples = interleaved([sampler(permute, tokens=tokens), *map(graph_timer.sampler, copies)], ROUNDS)
    ours, *theirs = (nbytes / statistics.median(us) / 1000 for us in samples)
    rates = {"`permute`, GB/s": f"{ours:,.0f}", "A copy, GB/s": f"{max(theirs):,.0f}"}
    return {"tokens": tokens, **rates, "Share": f"{ours / max(theirs):.0%}"}


if __name__ == "__main__":
    require_gpu()
    counting = [
        ratios(f"counting load, {routing} routing", {"post": "map+mask", "values": values}, {"post": "map+mask+count"})
        for routing, values in (("even", "normal"), ("skewed", "skewed"))
    ]
    narrow = [
        ratios(f"bf16 logits, {model}", {"model": model}, {"dtype": torch.bfloat16})
        for model in ("deepseek-v3", "kimi-k2", "qwen3", "qwen3-next")
    ]
    report(counting + narrow, [share_of_a_copy(tokens) for tokens in (1024, 4096, 16384)])

"""The host time of an eager call of each op. Needs a GPU."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

import serving_kernels as sk
from scripts._measuring import report, require_gpu
from serving_kernels.tooling import plans

TOKENS = 16


def host_us(call: Callable[[], object], calls: int = 50, before: Callable[[], object] = lambda: None) -> float:
    """Few enough calls at a time that none waits for room in the GPU's queue."""
    samples = []
    for _ in range(41):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(samples)


def as_first(call: Callable[[], object]) -> None:
    plans.clear()
    call()


def calls() -> dict[str, Callable[[str], object]]:
    """At DeepSeek-V3's sizes. Each takes the back end."""
    with torch.device("cuda"):
        logits, bias, scores = torch.randn(TOKENS, 256), torch.zeros(256), torch.randn(TOKENS, 129280)
        x = torch.randn(TOKENS, 8, 7168, dtype=torch.bfloat16)
        bitmask = torch.full((TOKENS, 4040), -1, dtype=torch.int32)
        post = sk.PostProcess(to_physical=torch.randperm(256), live_tokens=torch.tensor([TOKENS]))
    out, (weights, ids, _) = sk.sum_reduce(x), sk.topk_route(logits, 8)
    routing = sk.topk_route(logits, 8)

    def route(backend: str, post: sk.PostProcess | None = None, out: sk.Routing | None = None) -> sk.Routing:
        return sk.topk_route(
            logits, 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, post=post, out=out, backend=backend
        )

    return {
        "`sum_reduce` into `out`": lambda b: sk.sum_reduce(x, out=out, backend=b),
        "`sum_reduce` with weights and ids, into `out`": lambda b: sk.sum_reduce(
            x, weights=weights, ids=ids, out=out, backend=b
        ),
        "`apply_bitmask`, in place": lambda b: sk.apply_bitmask(scores, bitmask, backend=b),
        "`topk_route` into `out`": lambda b: route(b, None, routing),
        "`topk_route` with map and mask, into `out`": lambda b: route(b, post, routing),
        "`sum_reduce`": lambda b: sk.sum_reduce(x, backend=b),
        "`topk_route`": route,
        "`topk_postprocess`": lambda b: sk.topk_postprocess(weights, ids, post, backend=b),
        "`align_blocks`": lambda b: sk.align_blocks(ids, 256, 64, backend=b),
        "`permute`": lambda b: sk.permute(out, ids, 256, backend=b),
        "`masked_argmax`": lambda b: sk.masked_argmax(scores, bitmask, backend=b),
    }


def cells(call: Callable[[str], object]) -> dict[str, str]:
    times = {f"`{backend}`": host_us(functools.partial(call, backend)) for backend in ("cuda", "triton", "auto")}
    auto = functools.partial(call, "auto")
    times["`auto`, first call"] = host_us(auto, calls=1, before=plans.clear)
    times["second call"] = host_us(auto, calls=1, before=functools.partial(as_first, auto))
    return {title: f"{us:.1f}" for title, us in times.items()}


if __name__ == "__main__":
    require_gpu()
    rows = [{"Call": title} | cells(call) for title, call in calls().items()]
    x = torch.zeros(TOKENS, device="cuda")
    report(rows, remark=f"`torch.neg(x, out=x)` takes {host_us(lambda: torch.neg(x, out=x)):.1f} us on that CPU.")

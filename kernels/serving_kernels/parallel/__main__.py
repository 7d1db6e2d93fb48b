"""Check expert parallelism on this machine's ranks against one process's layer, and on GPUs time it.

torchrun --nproc-per-node 8 -m serving_kernels.parallel
"""

import datetime
import functools
import os
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
import typer
from torch import Tensor

from .. import Experts, fused_experts, topk_route
from ..runtime.sizes import cdiv
from . import ExpertParallel, Placement, rebalance

# The largest error of a token that passes, as a share of its norm. Rounding gives under 1%, and with fp8 about 5%.
_LIMITS = {False: 0.02, True: 0.15}
_CALLS, _ROUNDS = 10, 21


def _random(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)


def _over_ranks(value: float) -> float:
    """The largest of the ranks' values, where NaN counts as infinite."""
    largest = torch.tensor([value], device="cuda" if torch.cuda.is_available() else "cpu").nan_to_num(torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.item()


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _captured(step: Callable[[], Tensor], calls: int = 1) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    step()  # it compiles, and NCCL connects the ranks, neither of which a capture may do
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        results = [step() for _ in range(calls)]
    return graph, results[-1]


def _microseconds(run: Callable[[], object]) -> float:
    """The median over rounds of the slowest rank's time for one of the `_CALLS` calls in `run`."""
    samples = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()  # its collectives bring the ranks into step
        start.record()
        run()
        end.record()
        end.synchronize()
        samples.append(_over_ranks(start.elapsed_time(end) * 1000 / _CALLS))
    return statistics.median(samples)


def _check(parallel: ExpertParallel, whole: Experts, hidden: Tensor, logits: Tensor) -> float:
    """The worst error of any token, before and after a rebalance. With a capacity on GPUs, one graph runs both."""
    slots, ranks, top_k = parallel.physical_experts, parallel.ranks, parallel.top_k
    placement = Placement.from_logical(torch.arange(slots)[None] % whole.num_experts, ranks)
    held = placement.to_logical[0, parallel.local_slots]
    local, counters = Experts(whole.gate_up[held], whole.down[held]), torch.zeros(1, slots, dtype=torch.int32)

    def layer() -> Tensor:
        weights, ids, _ = topk_route(logits, top_k, post=placement.post_process(0, load=counters[0]))
        tokens = parallel.dispatch(hidden, weights, ids)
        return parallel.combine(fused_experts(tokens.hidden, local, tokens.weights, tokens.ids), tokens)

    graph, replayed = _captured(layer) if hidden.is_cuda and parallel.capacity else (None, None)
    expected = fused_experts(hidden, whole, *topk_route(logits, top_k)[:2], backend="reference").float()

    def error() -> float:
        if graph is not None:
            graph.replay()
        got = layer() if replayed is None else replayed
        return _over_ranks(((got - expected).norm(dim=1) / expected.norm(dim=1)).max().item())

    before = error()
    dist.all_reduce(counters)
    new = rebalance(placement.logical_load(counters), slots, ranks, previous=placement)
    new = Placement.from_logical(new.to_logical.flip(1), ranks)  # as even, and most slots move, even on one rank
    parallel.move_experts(local, placement.to_logical[0], new.to_logical[0])
    placement.copy_(new)
    after = error()
    parallel.check_capacity()
    return max(before, after)


def _time(parallel: ExpertParallel, hidden: Tensor, logits: Tensor) -> str:
    weights, ids, _ = topk_route(logits, parallel.top_k)
    tokens = parallel.dispatch(hidden, weights, ids)
    results = tokens.hidden.contiguous()
    steps = {
        "dispatch": lambda: parallel.dispatch(hidden, weights, ids).hidden,
        "combine": lambda: parallel.combine(results, tokens),
    }

    def eagerly(step: Callable[[], Tensor]) -> None:
        for _ in range(_CALLS):
            step()

    times = []
    for name, step in steps.items():
        run = _captured(step, _CALLS)[0].replay if parallel.capacity else functools.partial(eagerly, step)
        times.append(f"{name} {_microseconds(run):.0f} us")
    return f"; {', '.join(times)}, {'in a graph' if parallel.capacity else 'eagerly'}"


def main(tokens: int = 128, hidden: int = 7168, intermediate: int = 256, experts: int = 256, top_k: int = 8) -> None:
    """Check dispatch, combine and a rebalance, and on GPUs time them. Each rank has --tokens. Run it with torchrun."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start one process for each GPU: torchrun --nproc-per-node N -m serving_kernels.parallel")
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo", timeout=datetime.timedelta(minutes=5))
    ranks, is_right = dist.get_world_size(), True
    _say(f"{ranks} ranks on {torch.cuda.get_device_name() if has_gpu else 'the CPU, where nothing is timed'}")
    with device:
        torch.manual_seed(0)
        gate_up = _random(experts, 2 * intermediate, hidden, std=hidden**-0.5)
        whole, popularity = Experts(gate_up, _random(experts, hidden, intermediate)), torch.randn(experts)
        torch.manual_seed(1 + dist.get_rank())
        x, even = _random(tokens, hidden), torch.randn(tokens, experts)
    for capacity in (None, tokens):
        for fp8 in (False, True):
            make = functools.partial(ExpertParallel, hidden_size=hidden, top_k=top_k, capacity=capacity, fp8=fp8)
            # Only the check has a spare slot on each rank and skewed routing, which give it replicas.
            with device:  # it slows every torch call, so the timing stays outside
                error = _check(make((cdiv(experts, ranks) + 1) * ranks), whole, x, even + popularity)
            is_right &= (passed := error <= _LIMITS[fp8])
            times = _time(make(cdiv(experts, ranks) * ranks), x, even) if has_gpu and passed else ""
            _say(f"capacity={capacity}, fp8={fp8}: {'right' if passed else 'WRONG'}, off by {error:.1%}{times}")
    dist.destroy_process_group()
    if not is_right:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)

"""`sk.rebalance` beside DeepSeek's EPLB, as SGLang ships it. Needs SGLang's files, but no GPU."""

import importlib.metadata
import runpy
import time
from collections.abc import Callable
from typing import Any

import torch

import serving_kernels as sk
from scripts._markdown import table

LAYERS, EXPERTS, GROUPS, DRIFT, SEEDS = 58, 256, 8, 0.1, range(3)
SIGMAS = [0.5, 1.0, 1.5]
# Physical experts, ranks and nodes. Eight groups do not divide over the last two's nodes.
DEPLOYMENTS = [(288, 8, 1), (288, 16, 2), (288, 32, 4), (320, 64, 8), (288, 144, 18), (320, 320, 40)]


def eplb() -> Callable[..., sk.Placement]:
    """The file needs only torch, so it is run by itself, without the rest of SGLang."""
    path = importlib.metadata.distribution("sglang").locate_file("sglang/srt/eplb/eplb_algorithms/deepseek.py")
    function = runpy.run_path(str(path))["rebalance_experts"]

    def plan(load: torch.Tensor, slots: int, ranks: int, *, groups: int, nodes: int) -> sk.Placement:
        return sk.Placement.from_logical(function(load, slots, groups, nodes, ranks, groups % nodes == 0)[0], ranks)

    return plan


def busiest(placement: sk.Placement, load: torch.Tensor) -> torch.Tensor:
    """Each layer's largest load on a rank, over the mean."""
    loads = placement.rank_load(load)
    return loads.amax(1) / loads.mean(1)


def moved(old: sk.Placement, new: sk.Placement) -> torch.Tensor:
    return (old.to_logical != new.to_logical).double().mean(1)


def timed(plan: Callable[..., sk.Placement], *args: Any, **options: Any) -> tuple[sk.Placement, torch.Tensor]:
    start = time.process_time()
    return plan(*args, **options), torch.tensor([time.process_time() - start])


def trial(peer: Callable[..., sk.Placement], sigma: float, slots: int, ranks: int, nodes: int) -> dict[str, Any]:
    load = torch.empty(LAYERS, EXPERTS).log_normal_(0, sigma)
    later = load * torch.empty_like(load).log_normal_(0, DRIFT)
    sizes, options = (slots, ranks), {"groups": GROUPS, "nodes": nodes}
    (ours, seconds), (theirs, peer_seconds) = (timed(plan, load, *sizes, **options) for plan in (sk.rebalance, peer))
    kept, kept_seconds = timed(sk.rebalance, later, *sizes, **options, previous=ours)
    fresh = sk.rebalance(later, *sizes, groups=GROUPS, nodes=nodes)
    return {
        "ours": busiest(ours, load),
        "theirs": busiest(theirs, load),
        "seconds": seconds,
        "peer seconds": peer_seconds,
        "moved": moved(ours, kept),
        "peer moved": moved(theirs, peer(later, *sizes, **options)),
        "kept": busiest(kept, later) / busiest(fresh, later),
        "kept seconds": kept_seconds,
    }


def rows(peer: Callable[..., sk.Placement], sigma: float, *deployment: int) -> tuple[dict[str, Any], dict[str, Any]]:
    trials = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        trials.append(trial(peer, sigma, *deployment))
    got = {name: torch.cat([each[name] for each in trials]) for name in trials[0]}
    case = dict(zip(("Slots", "Ranks", "Nodes"), deployment, strict=True)) | {"Sigma": sigma}
    return case | {
        "Busiest rank": f"{got['ours'].mean():.4f}",
        "EPLB's": f"{got['theirs'].mean():.4f}",
        "Over EPLB's, worst layer": f"{(got['ours'] / got['theirs']).max():.4f}",
        "Seconds": f"{got['seconds'].median():.2f}",
        "EPLB's seconds": f"{got['peer seconds'].median():.2f}",
    }, case | {
        "Slots moved": f"{got['moved'].mean():.1%}",
        "In the worst layer": f"{got['moved'].max():.0%}",
        "By EPLB": f"{got['peer moved'].mean():.0%}",
        "Over a fresh plan, worst layer": f"{got['kept'].max():.4f}",
        "Seconds": f"{got['kept seconds'].median():.2f}",
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    planner = eplb()
    tables = zip(*(rows(planner, sigma, *each) for each in DEPLOYMENTS for sigma in SIGMAS), strict=True)
    caption = f"Measured on one CPU core, against SGLang {importlib.metadata.version('sglang')}, {time.strftime('%F')}."
    print(*map(table, tables), caption, sep="\n\n")

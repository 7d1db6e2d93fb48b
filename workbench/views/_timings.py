"""The page of a benchmark."""

import math
from typing import Any

from ..common import group_by, handles
from ..graph_bench import GenerationComparison, GraphComparison
from ..timing import Bench, Floors, with_case_replaced
from ._page import Page, Small, count, microseconds, split_parameters

NONE_RECORDED = "There is no GPU here, and no recorded result for this source and these cases."
_DISPROVED = (
    "A kernel beats the compute limit{}, so the floor ignores that limit. The op needs fewer operations than were "
    "counted, or runs them in a narrower type: give it flops=."
)


def provenance(result: Bench | GraphComparison | GenerationComparison) -> str:
    return f"{'Recorded' if result.recorded else 'Measured'} on {result.machine}"


def ratio_cells(row: dict[str, Any]) -> dict[str, str]:
    interval = "" if row["verdict"] == "baseline" else f"{row['low']:.2f} to {row['high']:.2f}"
    return {"ratio": f"{row['ratio']:.2f}x", "95% interval": interval, "verdict": row["verdict"]}


@handles("page", Bench)
def bench_page(bench: Bench) -> Page:
    headline = f"Timings of {bench.op}"
    if not bench.timings or bench.floors is None:
        return Page(headline, [*bench.left_out] if bench.machine.card else [NONE_RECORDED])
    rows, floors = bench._rows, bench.floors
    varying, fixed = split_parameters(timing.case for timing in bench.timings)
    by_case = group_by(rows, lambda row: row["case"]).values()
    has_flops = any(row["flops"] for row in rows)
    table = [_table_row(row, varying, row is group[0], has_flops) for group in by_case for row in group]
    versions = ", ".join(f"{c.name} {c.source}" for c in bench.entrants if c.is_peer and c.source)
    baseline = "the fastest peer" if any(row["peer"] for row in rows) else bench.entrants[0].name
    disproved = [group[0]["case"] for group in by_case if group[0]["flops"] and not group[0]["compute_floor_us"]]
    return Page(
        headline,
        [
            *(_summary(n, mean, bench._compared_rows, baseline) for n, mean in bench.speedups.items() if n != baseline),
            table,
            *(f"{row['impl']} is timed, but wrong at {row['case']}: {row['fault']}" for row in rows if row["fault"]),
            *_left_out(bench.left_out),
            *(_DISPROVED.format(case and f" at {case}") for case in disproved[:1]),
            Small(f"With {fixed}." if fixed else ""),
            Small(f"Microseconds per call in a CUDA graph. Rates, floor and ratio are for the time {bench.method}."),
            Small(_floors(floors, bench.chain)),
            Small(f"{provenance(bench)}." + (f" Peers: {versions}." if versions else "")),
        ],
    )


def _left_out(reasons: list[str]) -> list[str]:
    """A reason that holds on several cases is given once."""
    alike = group_by(reasons, lambda reason: with_case_replaced(reason, "at {}"))
    return [
        f"Left out: {same[0] if len(same) == 1 else text.replace('{}', count(len(same), 'case'), 1)}"
        for text, same in alike.items()
    ]


def _floors(floors: Floors, chain: bool) -> str:
    empty = floors.chain_launch_us if chain and floors.chain_launch_us else floors.launch_us
    peaks = "".join(f"; {name} products peak at {tflops:,.0f} TFLOP/s" for name, tflops in floors.tflops.items())
    return (
        f"Floor: an empty kernel takes {empty:.2f} us; memory reads {floors.read_gbps:,.0f} GB/s and "
        f"writes {floors.write_gbps:,.0f}; L2 reads {floors.cached_gbps:,.0f}{peaks}."
    )


def _table_row(row: dict[str, Any], varying: list[str], is_first: bool, has_flops: bool) -> dict[str, str]:
    return {name: str(row["parameters"].get(name, "")) if is_first else "" for name in varying} | {
        "implementation": row["impl"],
        **({} if math.isnan(row["chain_us"]) else {"chain us": microseconds(row["chain_us"])}),
        "cold us": microseconds(row["cold_us"]),
        "warm us": microseconds(row["warm_us"]),
        "host us": f"{row['host_us']:.0f}",
        "launches": str(row["launches"]),
        "GB/s": f"{row['gbps']:,.0f}",
        **({"TFLOP/s": f"{row['tflops']:,.1f}"} if has_flops else {}),
        "floor us": microseconds(row["floor_us"]) if is_first else "",
        **ratio_cells(row),
        "verdict": row["verdict"] + (", at floor" if row["at_floor"] else ""),
    }


def _summary(name: str, mean: float, rows: list[dict[str, Any]], baseline: str) -> str:
    own = [row for row in rows if row["impl"] == name]
    if noisy := sum(row["too_noisy"] for row in own):
        advice = "give the op a shorter producer, or use an idle GPU"
        return f"{name} has no ratio: in {count(noisy, 'case')} the chain's noise is as large as the time, so {advice}."
    ratios, at_floor = [row["ratio"] for row in own], sum(row["at_floor"] for row in own)
    spread = f", from {min(ratios):.2f}x to {max(ratios):.2f}x" if len(own) > 1 else ""
    mean_of = f" (the geometric mean over {count(len(own), 'case')}{spread})" if spread else ""
    text = f"{name} is {mean:.2f}x as fast as {baseline}{mean_of}."
    return text + (f" Within 10% of the floor in {at_floor}: tuning those is pointless." if at_floor else "")

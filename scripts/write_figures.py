"""Write the recorded benchmark into README.md and docs/performance.md, between their markers."""

import collections
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import workbench as wb
from scripts._markdown import filled, table
from scripts._paths import PERFORMANCE, RECORDED, ROOT
from scripts._recordings import outdated_cases
from workbench.views import microseconds, split_parameters

# The README's rows: a title, an op, and which of its cases.
HEADLINES = [
    ("`topk_route`, four models", "topk_route", "post == 'none'"),
    ("`topk_route` with map and mask, DeepSeek-V3", "topk_route", "post == 'map+mask'"),
    ("`align_blocks`", "align_blocks", "us > 0"),
    ("`permute`", "permute", "us > 0"),
    ("`sum_reduce`", "sum_reduce", "us > 0"),
    ("`sum_reduce` with weights, 7 slots in 8 absent", "fused_reduce", "absent > 0"),
    ("`sum_reduce` with weights, from permuted rows", "fused_reduce", "permuted"),
    ("`apply_bitmask`", "apply_bitmask", "us > 0"),
    ("`masked_argmax`", "masked_argmax", "us > 0"),
    ("`fused_experts`, bf16 and fp8", "fused_experts", "us > 0"),
    ("`moe_layer`, one token", "moe_layer", "tokens == 1"),
]
MARK = " †"
OUTDATED = "timed with a kernel or config that has changed since."


def recorded_benches() -> dict[str, wb.Bench]:
    return {bench.op: bench for bench in wb.load(RECORDED / "bench.json")}


def _recorded(benches: dict[str, wb.Bench]) -> list[tuple[str, str, str]]:
    """An op that has not been timed yet has no row."""
    return [row for row in HEADLINES if row[1] in benches]


def headline_cases(benches: dict[str, wb.Bench]) -> dict[str, pd.DataFrame]:
    rows = _recorded(benches)
    return {title: benches[op].frame.query(f"impl == 'auto' and {cases}") for title, op, cases in rows}


def machine_of(benches: Iterable[wb.Bench]) -> str:
    """Ops may be recorded one at a time, so on several days, or even machines."""
    dates = collections.defaultdict(set)
    for bench in benches:
        machine, _, date = str(bench.machine).rpartition(", ")
        dates[machine].add(date)
    return "; ".join(f"{machine}, {' and '.join(sorted(days))}" for machine, days in dates.items())


def extent(values: Iterable[float], digits: int = 0) -> str:
    low, *rest = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:,.{digits}f}" for value in (low, *rest[-1:])))


def headline(benches: dict[str, wb.Bench]) -> str:
    frames, shown = headline_cases(benches), _recorded(benches)
    outdated = {title: len(outdated_cases(benches[op]) & set(frames[title].case)) for title, op, _ in shown}
    rows = [
        {
            "Op": title + (MARK if outdated[title] else ""),
            "Cases": len(frame),
            "Geometric mean": f"**{statistics.geometric_mean(frame.ratio):.2f}x**",
            "Worst": f"{frame.ratio.min():.2f}x",
            "Best": f"{frame.ratio.max():.2f}x",
        }
        for title, frame in frames.items()
    ]
    count = sum(outdated.values())
    note = f"{MARK} {count} {'case was' if count == 1 else 'cases were'} {OUTDATED}" if count else ""
    if repeated := [f"`{op}`" for op in dict.fromkeys(op for _, op, _ in shown) if not benches[op].chain]:
        note += f" The rows of {', '.join(repeated)} are still times back to back, which overstate the gain."
    return f"{table(rows)}\n\nMeasured on {machine_of(benches.values())}.{note}"


def cells(bench: wb.Bench, remark: str = "") -> str:
    varying, fixed = split_parameters(timing.case for timing in bench.timings)
    rows, outdated = [], outdated_cases(bench)
    for title, case in bench.frame.groupby("case", sort=False):
        by_name = case.set_index("impl")
        auto, times = by_name.loc["auto"], by_name.us.map(microseconds)
        ratio = f"**{auto.ratio:.2f}x**{MARK if title in outdated else ''}"
        rows.append(
            {name: auto[name] for name in varying}
            | {candidate.name: times.get(candidate.name, "") for candidate in bench.entrants}
            | {"floor": microseconds(auto.floor_us), "GB/s": f"{auto.gbps:,.0f}", "ratio": ratio}
            | {f"{c} ratio": f"{case[case.peer][f'{c}_us'].min() / auto[f'{c}_us']:.2f}x" for c in ("cold", "warm")}
        )
    notes = [
        *([f"{MARK.strip()} At least one of our columns was {OUTDATED}"] if outdated else []),
        *(f"{t.impl} is timed, but wrong at one case: {t.fault}." for t in bench.timings if t.fault),
        *dict.fromkeys(
            re.sub(r" at [^:]*:", " is left out where a cell is empty:", why) + "." for why in bench.left_out
        ),
    ]
    return "\n\n".join([f"### `{bench.op}`{remark}", f"Timed {bench.method}, with {fixed}.", table(rows), *notes])


def details(benches: dict[str, wb.Bench], on_other_data: list[wb.Bench]) -> str:
    runs = [*benches.values(), *on_other_data]
    entrants = [candidate for bench in benches.values() for candidate in bench.entrants]
    peers = {f"{e.name.removesuffix(' + argmax')} {e.source}" for e in entrants if e.is_peer and e.source}
    floors = [bench.floors for bench in runs if bench.floors]
    summary = (
        f"Measured on {machine_of(runs)}, beside {', '.join(sorted(peers))}. Each table is one run, with its own "
        f"floors. An empty kernel took {extent((f.launch_us for f in floors), 2)} us back to back, and added "
        f"{extent((f.chain_launch_us for f in floors if f.chain_launch_us), 2)} to a chain. Memory read at "
        f"{extent(f.read_gbps for f in floors)} GB/s and wrote at {extent(f.write_gbps for f in floors)}, "
        f"and L2 read at {extent(f.cached_gbps for f in floors)}."
    )
    others = [cells(bench, ", on data that it is not tuned for") for bench in on_other_data]
    return "\n\n".join([summary, *map(cells, benches.values()), *others])


def pages() -> dict[Path, str]:
    """What each page should hold."""
    benches = recorded_benches()
    figures = {
        ROOT / "README.md": headline(benches),
        PERFORMANCE: details(benches, wb.load(RECORDED / "other_data.json")),
    }
    return {path: filled(path, "figures", text) for path, text in figures.items()}


def write() -> None:
    for page, content in pages().items():
        page.write_text(content)


if __name__ == "__main__":
    write()

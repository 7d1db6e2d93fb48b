"""Write the recorded benchmark into README.md and docs/performance.md, between their markers."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd

import workbench as wb
from scripts._markdown import filled, table
from scripts._paths import PERFORMANCE, RECORDED, ROOT
from scripts._recordings import OTHER_DATA, missing_cases, outdated_cases, selections
from workbench.common import group_by
from workbench.declaring import Case, label, plain
from workbench.timing import with_case_replaced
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
    ("`fused_experts`, bf16 and fp8", "fused_experts", "format in ('16-bit', 'fp8')"),
    ("`fused_experts`, 4-bit", "fused_experts", "format in ('int4', 'mxfp4')"),
    ("`moe_layer`, one token", "moe_layer", "tokens == 1"),
    ("`moe_layer`, 8 and 64 tokens", "moe_layer", "tokens > 1"),
    ("`sample`, top-k and top-p", "sample", "filters == 'top_k+top_p' and masks == 'none'"),
    ("`sample`, the same with JSON masks", "sample", "masks == 'json'"),
    ("`sample`, top-p", "sample", "filters == 'top_p'"),
    ("`sample`, no filter", "sample", "filters == 'none'"),
]
MARK = " †"
_UNTUNED = ", on data that it is not tuned for"
OUTDATED = "timed with a kernel or config that has changed since."


def recorded_benches() -> dict[str, wb.Bench]:
    return {bench.op: bench for bench in wb.load(RECORDED / "bench.json")}


def _recorded(benches: dict[str, wb.Bench]) -> list[tuple[str, str, str]]:
    """An op is shown only once all its cases have been timed, since a mean over some of them could flatter us."""
    return [row for row in HEADLINES if row[1] in benches and not missing_cases(benches[row[1]], {})]


def headline_cases(benches: dict[str, wb.Bench]) -> dict[str, pd.DataFrame]:
    rows = _recorded(benches)
    return {title: benches[op].frame.query(f"impl == 'auto' and {cases}") for title, op, cases in rows}


def by_machine(benches: Iterable[wb.Bench]) -> dict[str, list[wb.Bench]]:
    """Ops may be recorded one at a time, so on several machines and days. Each key names a machine and its dates."""
    machines = {}
    for runs in group_by(benches, lambda bench: str(replace(bench.machine, date=""))).values():
        days = [bench.machine.date for bench in runs]
        span = " to ".join(dict.fromkeys([min(days), max(days)]))
        machines[str(replace(runs[0].machine, date=span))] = runs
    return machines


def headline_machines(benches: dict[str, wb.Bench]) -> list[str]:
    return list(by_machine(benches[op] for _, op, _ in _recorded(benches)))


def _gpu(bench: wb.Bench) -> str:
    return str(bench.machine.card).removeprefix("NVIDIA ")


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
            "GPU": _gpu(benches[op]),
        }
        for (title, op, _), frame in zip(shown, frames.values(), strict=True)
    ]
    count = sum(outdated.values())
    note = f"{MARK} {count} {'case was' if count == 1 else 'cases were'} {OUTDATED}" if count else ""
    if repeated := [f"`{op}`" for op in dict.fromkeys(op for _, op, _ in shown) if not benches[op].chain]:
        note += f" The rows of {', '.join(repeated)} are still times back to back, which overstate the gain."
    if waiting := dict.fromkeys(f"`{row[1]}`" for row in HEADLINES if row not in shown):
        note += f" An op gets its rows once all its cases are timed. These lack some: {', '.join(waiting)}."
    return f"{table(rows)}\n\nMeasured on {'; '.join(headline_machines(benches))}.{note}"


def _label(case: Case, parameters: Iterable[str]) -> str:
    return label({name: case[name] for name in parameters})


def _faults(bench: wb.Bench, varying: Iterable[str]) -> list[str]:
    """A peer whose result is right, but not the same in every run, is not called wrong."""
    faulty = [timing for timing in bench.timings if timing.fault]
    unsteady = [timing for timing in faulty if "two runs on the same inputs differ" in timing.fault]
    wrong = [timing for timing in faulty if timing not in unsteady]
    return [
        *(f"{t.impl} is timed, but wrong at {_label(t.case, varying)}: {t.fault}." for t in wrong),
        *dict.fromkeys(f"On some cases the last bits of {t.impl}'s result differ from run to run." for t in unsteady),
    ]


def cells(bench: wb.Bench, file: str = "bench.json") -> str:
    remark = "" if file == "bench.json" else _UNTUNED
    untimed = list(map(plain, missing_cases(bench, selections(bench.op)[file])))
    varying, fixed = split_parameters([*(timing.case for timing in bench.timings), *untimed])
    rows, outdated, by_label = [], outdated_cases(bench), {label(each.case): each.case for each in bench.timings}
    timed = [each.name for each in bench.entrants if any(timing.impl == each.name for timing in bench.timings)]
    for title, case in bench.frame.groupby("case", sort=False):
        by_name = case.set_index("impl")
        auto, times = by_name.loc["auto"], by_name.us.map(microseconds)
        ratio = f"**{auto.ratio:.2f}x**{MARK if title in outdated else ''}"
        ratios = {f"{c} ratio": f"{case[case.peer][f'{c}_us'].min() / auto[f'{c}_us']:.2f}x" for c in ("cold", "warm")}
        rows.append(
            {name: str(by_label[str(title)][name]) for name in varying}
            | {name: times.get(name, "") for name in timed}
            | {"floor": microseconds(auto.floor_us), "GB/s": f"{auto.gbps:,.0f}"}
            | ({"ratio": ratio} | ratios if bench.frame.peer.any() else {})
        )
    notes = [
        *([f"{MARK.strip()} At least one of our columns was {OUTDATED}"] if outdated else []),
        *(["**Not timed yet:**\n\n" + "\n".join(f"- {_label(case, varying)}" for case in untimed)] if untimed else []),
        *_faults(bench, varying),
        *dict.fromkeys(f"{with_case_replaced(why, 'is left out where it has no time')}." for why in bench.left_out),
    ]
    method = f"Timed on the {_gpu(bench)} {bench.method}, with {fixed}."
    return "\n\n".join([f"### `{bench.op}`{remark}", method, table(rows), *notes])


def formats(bench: wb.Bench) -> str:
    """Our own times for one layer, in each format of its weights."""
    times = bench.frame.query("impl == 'auto' and experts == 128").pivot(index="tokens", columns="format", values="us")
    pairs = [("fp8", "16-bit"), ("int4", "16-bit"), ("int4", "fp8")]
    rows = [
        {"tokens": tokens}
        | {f"{new} over {old}": "" if us[[old, new]].hasnans else f"{us[old] / us[new]:.2f}x" for new, old in pairs}
        for tokens, us in times.iterrows()
    ]
    return f"### The experts' formats\n\nFrom the `fused_experts` table, for Qwen3-30B-A3B.\n\n{table(rows)}"


def _conditions(machine: str, runs: list[wb.Bench]) -> str:
    entrants = [candidate for bench in runs for candidate in bench.entrants]
    peers = {f"{re.split('[,+]', e.name)[0].strip()} {e.source}" for e in entrants if e.is_peer and e.source}
    floors = [bench.floors for bench in runs if bench.floors]
    return (
        f"Measured on {machine}, beside {', '.join(sorted(peers))}. "
        f"An empty kernel took {extent((f.launch_us for f in floors), 2)} us back to back, and added "
        f"{extent((f.chain_launch_us for f in floors if f.chain_launch_us), 2)} to a chain. Memory read at "
        f"{extent(f.read_gbps for f in floors)} GB/s and wrote at {extent(f.write_gbps for f in floors)}, "
        f"and L2 read at {extent(f.cached_gbps for f in floors)}."
    )


def details(benches: dict[str, wb.Bench], on_other_data: list[wb.Bench]) -> str:
    machines = [_conditions(*each) for each in by_machine([*benches.values(), *on_other_data]).items()]
    others = [cells(bench, "other_data.json") for bench in on_other_data]
    for op in sorted(OTHER_DATA.keys() - {bench.op for bench in on_other_data}):
        others.append(f"### `{op}`{_UNTUNED}\n\n**Not timed yet:** {label(OTHER_DATA[op])}.")
    return "\n\n".join([*machines, *map(cells, benches.values()), formats(benches["fused_experts"]), *others])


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

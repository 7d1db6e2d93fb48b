"""Read a report of Nsight Compute, and put its counters beside the kernels' source lines."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..disassembly import Kernel, opcode
from ._counters import Counters, LineCounters

_THROUGHPUTS = {
    "memory": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "L2 cache": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "L1 and shared memory": "l1tex__throughput.avg.pct_of_peak_sustained_active",
    "tensor cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "instructions": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
}
# If several allow the same number of blocks, the first is named.
_LIMITS = {"warps": "block size", "shared_mem": "shared memory", "registers": "registers", "blocks": "block count"}
_STALL = "smsp__pcsamp_warps_issue_stalled_"
_GLOBAL, _SHARED = "memory_l2_theoretical_sectors_global", "memory_l1_wavefronts_shared"
_INSTRUCTION_BYTES = 16

Place = tuple[str, int, str]


def read_report(path: Path, known: Sequence[Kernel]) -> list[Counters]:
    """`known` are the kernels whose source we have."""
    import ncu_report

    report = ncu_report.load_report(str(path))
    return [_counters(launch, known) for launches in report for launch in launches]


def _value(launch: Any, name: str) -> Any:
    """A metric that this GPU or this kernel does not have is 0."""
    return 0 if (metric := launch.metric_by_name(name)) is None else metric.value() or 0


def _by_address(launch: Any, name: str) -> dict[int, int]:
    if (metric := launch.metric_by_name(name)) is None or not metric.has_correlation_ids():
        return {}
    addresses = metric.correlation_ids()
    return {addresses.as_uint64(i): metric.as_uint64(i) for i in range(metric.num_instances())}


def _counters(launch: Any, known: Sequence[Kernel]) -> Counters:
    throughput = {unit: _value(launch, name) for unit, name in _THROUGHPUTS.items()}
    # Nsight Compute's summary has L1's rate only over the cycles in which it was active.
    active = _value(launch, "l1tex__cycles_active.avg") / (_value(launch, "l1tex__cycles_elapsed.avg") or 1)
    throughput["L1 and shared memory"] *= active
    # The busiest of the arithmetic pipelines, or the schedulers that feed them.
    if (busiest := _value(launch, "sm__throughput.avg.pct_of_peak_sustained_elapsed")) > throughput["tensor cores"] + 1:
        throughput["instructions"] = busiest
    return Counters(
        name=launch.name(),
        us=round(_value(launch, "gpu__time_duration.sum") / 1000, 2),
        blocks=int(_value(launch, "launch__grid_size")),
        threads=int(_value(launch, "launch__block_size")),
        multiprocessors=int(_value(launch, "device__attribute_multiprocessor_count")),
        registers=int(_value(launch, "launch__registers_per_thread")),
        shared_bytes=int(sum(_value(launch, f"launch__shared_mem_per_block_{kind}") for kind in ("static", "dynamic"))),
        throughput={unit: round(float(share), 1) for unit, share in throughput.items()},
        occupancy=round(_value(launch, "sm__warps_active.avg.pct_of_peak_sustained_active"), 1),
        max_occupancy=round(_value(launch, "sm__maximum_warps_per_active_cycle_pct"), 1),
        occupancy_limit=_LIMITS[min(_LIMITS, key=lambda name: _value(launch, f"launch__occupancy_limit_{name}"))],
        active_cycles=int(_value(launch, "sm__cycles_active.sum")),
        global_sectors=int(_value(launch, _GLOBAL)),
        shared_wavefronts=int(_value(launch, _SHARED)),
        lines=_lines(launch, known),
    )


def _places(launch: Any, known: Sequence[Kernel]) -> dict[int, Place]:
    """Each instruction's source line, if a known kernel has exactly these instructions, or else its own SASS."""
    sass = {at: " ".join(launch.sass_by_pc(at).split()) for at in sorted(_by_address(launch, "inst_executed"))}
    indices = {at: (at - next(iter(sass))) // _INSTRUCTION_BYTES for at in sass}
    for kernel in known:
        listed = kernel._instructions
        shared = [(at, listed[index]) for at, index in indices.items() if index < len(listed)]
        # The report also has the padding after the last instruction.
        if len(shared) == len(listed) and all(_kind(sass[at]) == _kind(text) for at, (text, _, _) in shared):
            return {at: (file, n, kernel.sources.get(file, {}).get(n, "")) for at, (_, file, n) in shared}
    return {at: ("", indices[at] + 1, text) for at, text in sass.items()}


def _kind(instruction: str) -> str:
    return opcode(instruction).partition(".")[0] if instruction else ""


def _lines(launch: Any, known: Sequence[Kernel]) -> list[LineCounters]:
    places = _places(launch, known)
    reasons = [name for name in launch.metric_names() if name.startswith(_STALL) and not name.endswith("_not_issued")]
    local = "memory_l2_theoretical_sectors_local"
    totals: dict[Place, collections.Counter[str]] = {place: collections.Counter() for place in places.values()}
    for name in [*reasons, _GLOBAL, f"{_GLOBAL}_ideal", _SHARED, f"{_SHARED}_ideal", local]:
        for address, count in _by_address(launch, name).items():
            if count and address in places:
                totals[places[address]][name] += count
    files = [*dict.fromkeys(file for file, _, _ in totals if file), ""]
    return [
        LineCounters(
            *place,
            stalls={name.removeprefix(_STALL): n for name, n in counts.most_common() if name in reasons},
            wasted_sectors=max(0, counts[_GLOBAL] - counts[f"{_GLOBAL}_ideal"]),
            wasted_wavefronts=max(0, counts[_SHARED] - counts[f"{_SHARED}_ideal"]),
            local_sectors=counts[local],
        )
        for place, counts in sorted(totals.items(), key=lambda pair: (files.index(pair[0][0]), pair[0][1]))
        if counts
    ]

"""Say in one sentence what bounds a kernel. The first rule that applies gives the answer.

Waste comes before a busy unit, since a kernel that moves needless bytes keeps memory busy too.
"""

from collections.abc import Callable
from typing import NamedTuple

from ._counters import STALLS, Counters, LineCounters

_BUSY = 70  # percent of a unit's peak
_SHORT_US = 5  # under the profiler an empty kernel takes about half of this
_MEMORY_STALLS = ("long_scoreboard", "lg_throttle", "drain", "mio_throttle", "tex_throttle")


class Diagnosis(NamedTuple):
    bound: str
    sentence: str


def diagnose(kernel: Counters) -> Diagnosis:
    rules = (_too_short, _small_grid, _spills, _uncoalesced, _bank_conflicts, _busy_unit, _low_occupancy)
    return next((found for rule in rules if (found := rule(kernel))), None) or _latency(kernel)


def _busiest(kernel: Counters) -> tuple[str, float]:
    return max(kernel.throughput.items(), key=lambda pair: pair[1])


def _waits_for_memory(kernel: Counters) -> bool:
    return 3 * sum(kernel.stalls.get(reason, 0) for reason in _MEMORY_STALLS) >= sum(kernel.stalls.values())


def _worst_line(kernel: Counters, cost: Callable[[LineCounters], int]) -> str:
    line = max(kernel.lines, key=cost)
    return f", most of all at `{line.text.strip()}`" if line.text else ""


def _too_short(kernel: Counters) -> Diagnosis | None:
    if kernel.us >= _SHORT_US or _busiest(kernel)[1] >= _BUSY:
        return None
    return Diagnosis(
        "launch latency",
        "it ends within a few microseconds, most of which go to starting it and to its first trips to memory, so "
        "fusing it with a neighbour will gain more than tuning it",
    )


def _small_grid(kernel: Counters) -> Diagnosis | None:
    if kernel.blocks > 0.6 * kernel.multiprocessors or _busiest(kernel)[1] >= _BUSY:
        return None
    idle = kernel.multiprocessors - kernel.blocks
    return Diagnosis(
        "a small grid",
        f"with {kernel.blocks} block{'s' * (kernel.blocks != 1)}, at least {idle} of the GPU's "
        f"{kernel.multiprocessors} multiprocessors stay idle, so split the work into more blocks",
    )


def _spills(kernel: Counters) -> Diagnosis | None:
    local = sum(line.local_sectors for line in kernel.lines)
    if 2 * local <= kernel.global_sectors or not _waits_for_memory(kernel):
        return None
    return Diagnosis(
        "register spills",
        f"{local / (local + kernel.global_sectors):.0%} of its traffic goes to local memory, because its values do not "
        f"fit in {kernel.registers} registers a thread or an array is indexed at run time, so give each "
        "thread less to hold",
    )


def _uncoalesced(kernel: Counters) -> Diagnosis | None:
    wasted = sum(line.wasted_sectors for line in kernel.lines)
    if not wasted or wasted < 0.45 * kernel.global_sectors or not _waits_for_memory(kernel):
        return None
    return Diagnosis(
        "uncoalesced accesses",
        f"{wasted / kernel.global_sectors:.0%} of the sectors that it requests could be saved"
        f"{_worst_line(kernel, lambda line: line.wasted_sectors)}, so let neighbouring threads touch "
        "neighbouring addresses",
    )


def _bank_conflicts(kernel: Counters) -> Diagnosis | None:
    # Shared memory does one wavefront a cycle.
    wasted = sum(line.wasted_wavefronts for line in kernel.lines)
    if not wasted or wasted < 0.3 * kernel.active_cycles:
        return None
    return Diagnosis(
        "bank conflicts",
        f"{wasted / kernel.shared_wavefronts:.0%} of its passes over shared memory repeat an access"
        f"{_worst_line(kernel, lambda line: line.wasted_wavefronts)}, so pad or swizzle that array",
    )


def _busy_unit(kernel: Counters) -> Diagnosis | None:
    unit, share = _busiest(kernel)
    if share < _BUSY:
        return None
    if kernel.throughput["memory"] >= max(_BUSY, share - 10):  # whatever memory moves also passes through L2
        unit, share = "memory", kernel.throughput["memory"]
    bound, remedy = {
        "memory": ("memory bandwidth", "move fewer bytes"),
        "L2 cache": ("L2 bandwidth", "keep more of what it reads twice in registers or shared memory"),
        "L1 and shared memory": ("L1 and shared memory", "use fewer and wider accesses"),
        "tensor cores": ("the tensor cores", "do fewer products, or use a narrower type"),
        "instructions": ("instruction throughput", "execute fewer instructions"),
    }[unit]
    return Diagnosis(bound, f"it reaches {share:.0f}% of that peak, so to go much faster it must {remedy}")


def _low_occupancy(kernel: Counters) -> Diagnosis | None:
    if kernel.max_occupancy > 25 or kernel.occupancy < 0.7 * kernel.max_occupancy or not _waits_for_memory(kernel):
        return None
    return Diagnosis(
        "low occupancy",
        f"its {kernel.occupancy_limit} let{'s' * (kernel.occupancy_limit != 'registers')} a multiprocessor hold only "
        f"{kernel.max_occupancy:.0f}% of its warps, which is too few to hide the wait for memory",
    )


def _latency(kernel: Counters) -> Diagnosis:
    unit, share = _busiest(kernel)
    waits = {reason: n for reason, n in kernel.stalls.items() if reason not in ("selected", "not_selected")}
    why = (
        f", and its warps most often wait for {STALLS.get(reason, reason)}" if (reason := next(iter(waits), "")) else ""
    )
    return Diagnosis("latency", f"no unit is near its peak (the busiest, {unit}, is at {share:.0f}%){why}")

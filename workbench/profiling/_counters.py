"""One kernel's hardware counters, as plain data."""

import collections
from dataclasses import dataclass

UNITS = ("memory", "L2 cache", "L1 and shared memory", "tensor cores", "instructions")
# Nsight Compute's stall reasons, and what a warp is waiting for in each.
STALLS = {
    "long_scoreboard": "a load from global or local memory",
    "short_scoreboard": "shared memory or a special function",
    "lg_throttle": "room in the queue to global memory",
    "mio_throttle": "room in the queue to shared memory",
    "tex_throttle": "room in the texture queue",
    "math_pipe_throttle": "a busy arithmetic unit",
    "barrier": "other warps at a barrier",
    "membar": "a memory fence",
    "drain": "its last stores to finish",
    "wait": "the previous instruction's result",
    "not_selected": "its turn, while another warp runs",
    "no_instructions": "instructions to be fetched",
    "imc_miss": "the constant cache",
    "branch_resolving": "a branch",
    "warpgroup_arrive": "the tensor cores",
    "gmma": "the tensor cores",
    "selected": "nothing: it is running",
}


@dataclass(frozen=True)
class LineCounters:
    """A source line's counters. If the kernel's source is unknown, `file` is "" and `text` is one SASS instruction.

    `stalls` counts the samples in which a warp was at this line, by Nsight Compute's name for why it waited. A sample
    lands on the instruction that waits, which is the first to use a load's result and not the load itself.
    `wasted_sectors` is the 32-byte sectors of global memory that it moved beyond the minimum, `wasted_wavefronts` the
    extra passes over shared memory that bank conflicts cost, and `local_sectors` its traffic to local memory.
    """

    file: str
    number: int
    text: str
    stalls: dict[str, int]
    wasted_sectors: int
    wasted_wavefronts: int
    local_sectors: int

    @property
    def samples(self) -> int:
        """The number of samples at this line."""
        return sum(self.stalls.values())


@dataclass(frozen=True)
class Counters:
    """One launch's counters.

    `us` is its duration under the profiler, which cannot be compared with a benchmark's time. `throughput` has the
    percentage of its peak that each unit reached: "memory", "L2 cache", "L1 and shared memory", "tensor cores" and
    "instructions". `occupancy` is the percentage of a multiprocessor's warp slots that were in use, of at most
    `max_occupancy`, which `occupancy_limit` sets. `global_sectors` and `shared_wavefronts` include the wasted ones.
    """

    name: str
    us: float
    blocks: int
    threads: int
    multiprocessors: int
    registers: int
    shared_bytes: int
    throughput: dict[str, float]
    occupancy: float
    max_occupancy: float
    occupancy_limit: str
    active_cycles: int
    global_sectors: int
    shared_wavefronts: int
    lines: list[LineCounters]

    @property
    def stalls(self) -> dict[str, int]:
        """The samples of all lines by stall reason, the most frequent first."""
        totals: collections.Counter[str] = collections.Counter()
        for line in self.lines:
            totals.update(line.stalls)
        return dict(totals.most_common())

"""The page of a profile: what bounds the kernel, then its throughput, occupancy and stalls by source line."""

from ..common import handles
from ..declaring import label
from ..profiling import STALLS, Counters, LineCounters, Profile, sentence_on
from ._page import Page, Small, Table, count, microseconds

_MAX_KERNELS = 6
_MAX_LINES = 12
_FEW_SAMPLES = 100
_NONE_RECORDED = "A profile needs a GPU. There is none here, and no recorded profile for this source and this case."


@handles("page", Profile)
def page(profile: Profile) -> Page:
    if not profile.kernels:
        return Page(f"Profile of {profile.impl}", [_NONE_RECORDED])
    longest = sorted(profile.kernels, key=lambda kernel: -kernel.us)
    total = sum(kernel.us for kernel in longest)
    blocks: list[str | Table] = []
    for kernel in longest[:_MAX_KERNELS]:
        share = f" It takes {kernel.us / total:.0%} of the time of {len(longest)} launches." if longest[1:] else ""
        blocks += [sentence_on(kernel) + share, _throughput(kernel), _occupancy(kernel), *_stalls(kernel)]
    if rest := longest[_MAX_KERNELS:]:
        blocks.append(f"Left out: {count(len(rest), 'shorter kernel')}, which .kernels has.")
    settings = label(profile.case | profile.config)
    durations = ", ".join(f"{microseconds(kernel.us)} us" for kernel in longest[:_MAX_KERNELS])
    small_print = (
        f"{f'With {settings}. ' if settings else ''}Nsight Compute ran each kernel alone, "
        f"with a {profile.cache} cache: {durations}. Compare those times only with other profiles. "
        f"{'Recorded' if profile.recorded else 'Measured'} on {profile.machine}."
    )
    return Page(f"Profile of {profile.impl}", [*blocks, Small(small_print)])


def _bar(percent: float) -> str:
    return "█" * round(min(percent, 100) / 5)


def _throughput(kernel: Counters) -> Table:
    return [{"unit": unit, "% of peak": f"{share:.0f}", "": _bar(share)} for unit, share in kernel.throughput.items()]


def _occupancy(kernel: Counters) -> str:
    limit = "" if kernel.max_occupancy == 100 else f", limited by its {kernel.occupancy_limit}"
    return (
        f"Occupancy: {kernel.occupancy:.0f}% of a possible {kernel.max_occupancy:.0f}%{limit}. "
        f"It launches {count(kernel.blocks, 'block')} of {kernel.threads} threads, with {kernel.registers} registers a "
        f"thread and {kernel.shared_bytes:,} bytes of shared memory a block."
    )


def _stalls(kernel: Counters) -> list[str | Table]:
    if (total := sum(kernel.stalls.values())) < _FEW_SAMPLES:
        return [f"It is too short to tell where its warps wait, with {count(total, 'sample')}: profile a larger case."]
    ranked = sorted(kernel.lines, key=lambda line: (not _waste(line, kernel), -line.samples))[:_MAX_LINES]
    shown = [line for line in kernel.lines if line in ranked and (100 * line.samples >= total or _waste(line, kernel))]
    has_files = len({line.file for line in shown if line.file}) > 1
    rows = [
        {
            "line": f"{line.file}:{line.number}" if has_files and line.file else str(line.number or ""),
            "source" if any(each.file for each in shown) else "SASS": line.text.strip() or "(added by the compiler)",
            "% of samples": f"{100 * line.samples / total:.0f}",
            "warps here wait for": STALLS.get(reason := next(iter(line.stalls), ""), reason),
            "waste": _waste(line, kernel),
        }
        for line in shown
    ]
    return [[{name: cell for name, cell in row.items() if any(other[name] for other in rows)} for row in rows]]


def _waste(line: LineCounters, kernel: Counters) -> str:
    """Each kind of waste that is over a twentieth of the kernel's traffic of that kind."""
    kinds = {
        "uncoalesced": line.wasted_sectors / max(1, kernel.global_sectors),
        "bank conflicts": line.wasted_wavefronts / max(1, kernel.shared_wavefronts),
        "local memory": line.local_sectors / max(1, kernel.global_sectors),
    }
    return ", ".join(kind for kind, share in kinds.items() if share > 0.05)

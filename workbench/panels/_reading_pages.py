"""What the tuner says of the chosen config."""

from ..common import paired_ratio
from ..declaring import label, plain
from ..timing import Bench
from ..tuning import Sweep
from ..views import NONE_RECORDED, Page, bench_page, check_page, microseconds
from ._reading import CHOSEN, Reading

# Of the chosen case alone: others may have passed where it was not run.
_VERDICTS = {
    "passed": "No mismatch",
    "compiled": "Compiles, but running it takes a GPU",
    "too large": "Not run: too large for a CPU",
    "unsupported": "Not run: the case is not supported",
    "missing": "Not run: it is not installed",
}


def pages(impl: str, reading: Reading, recorded: Sweep | None) -> list[Page]:
    subject = f"{impl}({label(reading.config)}) at {label(reading.case)}"
    if reading.error:
        return [Page("Rejected", [subject, reading.error])]
    if reading.report is None:
        return [Page("Checking…", [subject])]
    check = check_page(reading.report)
    verdict = next(_VERDICTS[o.status] for o in reading.report.outcomes if o.case == plain(reading.case))
    result = [Page(verdict, [subject, *(str(line).strip() for line in check.blocks), _compiled(reading)])]
    if not reading.is_done:
        return [*result, Page("Timing…")]
    if reading.bench is None:
        return [*result, Page("Timings", [_in_sweep(reading, recorded) or NONE_RECORDED])]
    summary = [_in_sweep(reading, recorded)] if reading.bench.recorded else []
    return [
        *result,
        Page("Timings", [_against_incumbent(impl, reading.bench), *summary, *bench_page(reading.bench).blocks]),
    ]


def _compiled(reading: Reading) -> str:
    if reading.assembly is None:
        return f"No assembly: {reading.no_assembly}"
    kernels = [
        f"{k.name} has {k.registers} registers and spills {k.spill_bytes} bytes" for k in reading.assembly.kernels
    ]
    return f"Compiled for {reading.assembly.arch}: {'; '.join(dict.fromkeys(kernels))}."


def _against_incumbent(impl: str, bench: Bench) -> str:
    timings = {timing.impl: timing for timing in bench.timings}
    if impl not in timings:
        return ""
    incumbent = f"The row {impl} is the incumbent ({label(timings[impl].config) or 'it has no config'})."
    if CHOSEN not in timings:
        return incumbent
    ratio = paired_ratio(bench._samples(timings[impl]), bench._samples(timings[CHOSEN]))
    interval = f"{ratio.low:.2f} to {ratio.high:.2f}"
    return f"{incumbent} Against it the chosen config is {ratio.value:.2f}x ({interval}): {ratio.verdict}."


def _in_sweep(reading: Reading, sweep: Sweep | None) -> str:
    """Both times from the one run."""
    trials = [trial for trial in sweep.trials if trial.case == plain(reading.case) and trial.us] if sweep else []
    chosen = next((trial.us for trial in trials if trial.config == plain(reading.config)), None)
    if sweep is None or chosen is None:
        return ""
    others = {
        "that run's incumbent": [t.us for t in trials if t.is_incumbent],
        "its winner": [t.us for t in trials if t.is_winner],
    }
    rest = "".join(f", {name} {microseconds(times[0])}" for name, times in others.items() if times and times[0])
    return f"In a sweep recorded on {sweep.machine}, the chosen config took {microseconds(chosen)} us{rest}."

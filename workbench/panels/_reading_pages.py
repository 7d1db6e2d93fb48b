"""The pages that the tuner shows for the selected config."""

from ..common import paired_ratio
from ..declaring import label, plain
from ..timing import Bench
from ..tuning import Sweep
from ..views import NONE_RECORDED, Page, bench_page, check_page, microseconds
from ._reading import CHOSEN, Reading

# The verdict is for the selected case alone. Other cases may have passed even if this one was not run.
_VERDICTS = {
    "passed": "No mismatch",
    "compiled": "Compiles, but running it needs a GPU",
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
    blocks = [_against_incumbent(impl, reading.bench), *summary, *bench_page(reading.bench).blocks]
    return [*result, Page("Timings", blocks)]


def _compiled(reading: Reading) -> str:
    if reading.assembly is None:
        return f"No assembly: {reading.no_assembly}"
    kernels = reading.assembly.kernels
    usage = [f"{k.name} has {k.registers} registers and spills {k.spill_bytes} bytes" for k in kernels]
    return f"Compiled for {reading.assembly.arch}: {'; '.join(dict.fromkeys(usage))}."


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
    """Compare the config with the incumbent and the winner, using only times from the recorded sweep."""
    trials = [trial for trial in sweep.trials if trial.case == plain(reading.case) and trial.us] if sweep else []
    chosen = next((trial.us for trial in trials if trial.config == plain(reading.config)), None)
    if sweep is None or chosen is None:
        return ""
    incumbents, winners = [t.us for t in trials if t.is_incumbent], [t.us for t in trials if t.is_winner]
    others = {"that run's incumbent": incumbents, "its winner": winners}
    rest = "".join(f", {name} {microseconds(times[0])}" for name, times in others.items() if times and times[0])
    return f"In a sweep recorded on {sweep.machine}, the chosen config took {microseconds(chosen)} us{rest}."

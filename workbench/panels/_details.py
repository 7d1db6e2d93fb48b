"""The pages behind the tuner's tabs that are plain text and tables."""

from ..declaring import label
from ..views import NONE_RECORDED, Page, Small, bench_page, check_page, winners
from ._reading import CHOSEN, Reading
from ._sweep_run import SweepRun
from ._tuner_state import TunerState


def check_details(reading: Reading) -> Page:
    if reading.error:
        return Page("Rejected", [reading.error])
    if reading.report is None or not reading.is_done:
        return Page("", ["The check was stopped." if reading.is_stopped else "Checking…"])
    return check_page(reading.report)


def timing_details(impl: str, reading: Reading, runs: list[SweepRun]) -> Page:
    """The benchmark of the selection, and each sweep's winners."""
    page = Page("", ["There is no benchmark of this selection."])
    if reading.bench is not None:
        configs = {timing.impl: label(timing.config) for timing in reading.bench.timings if timing.config}
        configs |= {CHOSEN: label(reading.config)} if any(t.impl == CHOSEN for t in reading.bench.timings) else {}
        rows = [Small(f"The row {name} has {config}.") for name, config in configs.items()]
        page = Page(f"Timings of {impl}", [*bench_page(reading.bench).blocks, *rows])
    for run in runs:
        if sweep := run.timed:
            origin = "Recorded" if sweep is run.recorded else "Measured"
            page.blocks += [f"The winners of {run.code.impl.name}:", *winners(sweep, origin)]
    return page


def provenance(state: TunerState) -> Page:
    """Where each of the panel's numbers comes from."""
    reading, run, recorded = state.reading, state.sweeper.runs[0], state.sweeper.recorded
    sweep, is_recorded = recorded or run.timed, recorded is not None
    fingerprint = run.code.fingerprint
    facts = {"Case": label(reading.case), "Config": label(reading.config), "Hash of the code": fingerprint[:12]}
    if reading.report is not None and reading._status == "passed":
        facts["Check"] = f"On {reading.report.card or 'the CPU'}, against the op's reference."
    if (bench := reading.bench) is not None:
        facts["Time"] = f"{'Recorded' if bench.recorded else 'Measured'} {bench.method}, on {bench.machine}."
        facts["Peers"] = ", ".join(f"{c.name} {c.source}".strip() for c in bench.entrants if c.is_peer)
    elif reading.timer_us:
        facts["Time"] = "By your timer."
    elif reading.is_done and reading.report is not None and not reading.report.card and not is_recorded:
        facts["Time"] = NONE_RECORDED
    if sweep is not None:
        facts["Map"] = f"{'Recorded' if is_recorded else 'Measured'} {sweep.method}, on {sweep.machine}."
        facts["Reused"] = "" if is_recorded else f"{sweep.reused} of its trials came from the store."
    facts["Store"] = str(state.sweeper.store.path)
    return Page("", [f"{name}: {value}" for name, value in facts.items() if value])

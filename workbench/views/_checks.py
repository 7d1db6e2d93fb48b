"""The page of a check's report, and the message of a mismatch."""

import collections

from ..checking import FALSE_ALARM_RATE, LAYOUT_ADVICE, OTHER_LAYOUTS, CheckReport, Mismatch, Outcome
from ..common import DEFAULT_ARCH, group_by, handles
from ..declaring import label
from ._page import Page, Small, count


@handles("page", CheckReport)
def check_page(report: CheckReport) -> Page:
    by_impl = group_by(report.outcomes, lambda outcome: outcome.impl)
    verdict = _verdict({name: {outcome.status for outcome in outcomes} for name, outcomes in by_impl.items()})
    refusals = [
        f"{outcome.impl} refuses {variant} ({reason})"
        for outcome in report.outcomes
        for variant, reason in outcome.refused.items()
    ]
    # What became of the cases is small print, unless it explains why an implementation did not run.
    passed = {outcome.impl for outcome in report.outcomes if outcome.status == "passed"}
    summaries = {name: f"{name}: {_summary(outcomes, report.card)}" for name, outcomes in by_impl.items()}
    return Page(
        f"Check of {report.op} ({', '.join(by_impl)}): {verdict}",
        [
            *(summary for name, summary in summaries.items() if name not in passed),
            *{refusal.partition(" (")[0]: refusal for refusal in refusals}.values(),
            *report.notes,
            *(Small(summary) for name, summary in summaries.items() if name in passed),
        ],
    )


def _verdict(statuses: dict[str, set[str]]) -> str:
    ran = [name for name, found in statuses.items() if "passed" in found]
    compiled = [name for name, found in statuses.items() if name not in ran and "compiled" in found]
    if not ran or len(ran) == len(statuses):
        return "no mismatch" if ran else "nothing was run"
    others = {"only compiled": compiled, "not run": [name for name in statuses if name not in ran + compiled]}
    return "; ".join([f"no mismatch in {', '.join(ran)}", *(f"{k}: {', '.join(v)}" for k, v in others.items() if v)])


def _summary(outcomes: list[Outcome], gpu: str | None) -> str:
    counts = collections.Counter((outcome.status, outcome.reason) for outcome in outcomes)
    interpreted = any(outcome.interpreted for outcome in outcomes)
    on_cpu = "in the interpreter" if interpreted else "on the CPU without running a kernel"
    phrases = {
        "passed": "passed {n} " + (f"on {gpu}" if gpu else on_cpu),
        "compiled": f"compiled {{n}} for {DEFAULT_ARCH}, but running it needs a GPU",
        "too large": "skipped {n} too large for a CPU",
        "unsupported": "does not support {n}",
        "missing": "left out",
    }
    lines = [
        phrase.format(n=count(number, "case")) + (f" ({reason})" if reason else "")
        for status, phrase in phrases.items()
        for (found, reason), number in counts.items()
        if found == status
    ]
    if draws := sum(outcome.draws for outcome in outcomes):
        lines.append(f"tested the frequencies of {draws:,} draws (false alarms: {FALSE_ALARM_RATE:.0e} a case at most)")
    return "; ".join(lines)


@handles("page", Mismatch)
def mismatch_page(mismatch: Mismatch) -> Page:
    def facts(**values: str | None) -> list[str]:
        return [f"  {name + ':':9}{value}" for name, value in values.items() if value]

    advice = f"  It is right on the layout as given. {LAYOUT_ADVICE}" if mismatch.variant in OTHER_LAYOUTS else ""
    conditions = facts(case=label(mismatch.case), config=label(mismatch.config), variant=mismatch.variant)
    return Page(
        f"{mismatch.impl} is wrong: {mismatch.problem}" if mismatch.impl else mismatch.problem,
        [*facts(pattern=mismatch.pattern), advice, _error_map(mismatch), Small("\n".join(conditions))],
    )


@handles("text", Mismatch)
def mismatch_text(mismatch: Mismatch) -> str:
    return mismatch_page(mismatch).text()


def _error_map(mismatch: Mismatch) -> str:
    if not mismatch.error_map:
        return ""
    rows, columns = mismatch.shape
    lines = ["".join("#" if share == 1 else "+" if share else "." for share in row) for row in mismatch.error_map]
    return "\n    ".join([f"  {mismatch.output} as {rows} x {columns} (# wrong, + partly wrong, . right):", *lines])

"""A check's report, and a mismatch's message."""

import collections

from ..checking import AS_GIVEN, LAYOUTS, CheckReport, Mismatch, Outcome
from ..common import DEFAULT_ARCH, handles
from ..declaring import label
from ._page import Page, count


@handles("page", CheckReport)
def check_page(report: CheckReport) -> Page:
    by_impl: dict[str, list[Outcome]] = {}
    for outcome in report.outcomes:
        by_impl.setdefault(outcome.impl, []).append(outcome)
    verdict = "no mismatch" if report.passed else "nothing was run"
    lines = [f"  {name}: {line}" for name, outcomes in by_impl.items() for line in _summary(outcomes, report.card)]
    return Page(f"Check of {report.op} ({', '.join(by_impl)}): {verdict}", [*lines, *report.notes])


def _summary(outcomes: list[Outcome], card: str | None) -> list[str]:
    tally = collections.Counter((outcome.status, outcome.reason) for outcome in outcomes)
    interpreted = any(outcome.interpreted for outcome in outcomes)
    on_cpu = "in the interpreter" if interpreted else "on the CPU without running a kernel"
    phrases = {
        "passed": "passed {n} " + (f"on {card}" if card else on_cpu),
        "compiled": f"compiled {{n}} for {DEFAULT_ARCH}, but running CUDA takes a GPU",
        "too large": "skipped {n} too large for a CPU",
        "unsupported": "does not support {n}",
        "missing": "left out",
    }
    lines = [
        phrase.format(n=count(number, "case")) + (f" ({reason})" if reason else "")
        for status, phrase in phrases.items()
        for (found, reason), number in tally.items()
        if found == status
    ]
    refusals = {trial: reason for outcome in outcomes for trial, reason in outcome.refused.items()}
    return ["; ".join(lines), *(f"refuses {trial} ({reason})" for trial, reason in refusals.items())]


@handles("text", Mismatch)
def mismatch_text(mismatch: Mismatch) -> str:
    lines = [f"{mismatch.impl} is wrong: {mismatch.problem}" if mismatch.impl else mismatch.problem]
    facts = {
        "pattern": mismatch.pattern,
        "case": label(mismatch.case),
        "config": label(mismatch.config),
        "trial": mismatch.variant,
    }
    lines += [f"  {name + ':':9}{value}" for name, value in facts.items() if value]
    if mismatch.variant in LAYOUTS and mismatch.variant != AS_GIVEN:
        lines.append("  It is right on the layout as given. Handle this one too, or refuse it by raising ValueError.")
    if mismatch.error_map:
        rows, columns = mismatch.shape
        lines.append(f"  {mismatch.output} as {rows} x {columns} (# wrong, + partly wrong, . right):")
        lines += [
            "    " + "".join("#" if share == 1 else "+" if share else "." for share in row)
            for row in mismatch.error_map
        ]
    return "\n".join(lines)

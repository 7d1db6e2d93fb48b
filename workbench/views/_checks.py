"""The page of a check's report, and the message of a mismatch."""

import collections

from ..checking import LAYOUT_ADVICE, OTHER_LAYOUTS, CheckReport, Mismatch, Outcome
from ..common import DEFAULT_ARCH, group_by, handles
from ..declaring import label
from ._page import Page, count


@handles("page", CheckReport)
def check_page(report: CheckReport) -> Page:
    by_impl = group_by(report.outcomes, lambda outcome: outcome.impl)
    verdict = _verdict({name: {outcome.status for outcome in outcomes} for name, outcomes in by_impl.items()})
    lines = [f"  {name}: {line}" for name, outcomes in by_impl.items() for line in _summary(outcomes, report.card)]
    return Page(f"Check of {report.op} ({', '.join(by_impl)}): {verdict}", [*lines, *report.notes])


def _verdict(statuses: dict[str, set[str]]) -> str:
    ran = [name for name, found in statuses.items() if "passed" in found]
    compiled = [name for name, found in statuses.items() if name not in ran and "compiled" in found]
    if not ran or len(ran) == len(statuses):
        return "no mismatch" if ran else "nothing was run"
    others = {"only compiled": compiled, "not run": [name for name in statuses if name not in ran + compiled]}
    return "; ".join([f"no mismatch in {', '.join(ran)}", *(f"{k}: {', '.join(v)}" for k, v in others.items() if v)])


def _summary(outcomes: list[Outcome], gpu: str | None) -> list[str]:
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
    refusals = {variant: reason for outcome in outcomes for variant, reason in outcome.refused.items()}
    return ["; ".join(lines), *(f"refuses {variant} ({reason})" for variant, reason in refusals.items())]


@handles("text", Mismatch)
def mismatch_text(mismatch: Mismatch) -> str:
    lines = [f"{mismatch.impl} is wrong: {mismatch.problem}" if mismatch.impl else mismatch.problem]
    case, config = label(mismatch.case), label(mismatch.config)
    facts = {"pattern": mismatch.pattern, "case": case, "config": config, "variant": mismatch.variant}
    lines += [f"  {name + ':':9}{value}" for name, value in facts.items() if value]
    if mismatch.variant in OTHER_LAYOUTS:
        lines.append(f"  It is right on the layout as given. {LAYOUT_ADVICE}")
    if mismatch.error_map:
        rows, columns = mismatch.shape
        lines.append(f"  {mismatch.output} as {rows} x {columns} (# wrong, + partly wrong, . right):")
        for row in mismatch.error_map:
            lines.append("    " + "".join("#" if share == 1 else "+" if share else "." for share in row))
    return "\n".join(lines)

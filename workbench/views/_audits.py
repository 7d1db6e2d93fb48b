"""The page of an audit."""

from ..common import handles
from ..tuning import Audit
from ._page import Page, Small, count

_REMEDY = "Sweep these cases again with wb.sweep, and call .export() on the result to replace their entries."


@handles("page", Audit)
def page(audit: Audit) -> Page:
    if not audit.tables:
        return Page(f"Audit of {audit.op}: no table for {audit.machine.arch}")
    scope = f"on {audit.machine}" if audit.timed else "without a GPU, so speed was not checked"
    verdict = "passed" if audit.ok else count(len(audit.findings), "finding")
    findings = [{"finding": each.kind, "entry": each.entry, "detail": each.detail} for each in audit.findings]
    return Page(
        f"Audit of {audit.op}: {verdict}",
        ["" if audit.ok else _REMEDY, findings, Small(f"Entries checked: {audit.entries}, {scope}.")],
    )

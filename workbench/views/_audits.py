"""The page of an audit."""

from ..common import handles
from ..tuning import Audit
from ._page import Page, count


@handles("page", Audit)
def page(audit: Audit) -> Page:
    if not audit.tables:
        return Page(f"Audit of {audit.op}: no table for {audit.machine.arch}")
    scope = f"on {audit.machine}" if audit.timed else "without a GPU, so speed was not checked"
    verdict = "passed" if audit.ok else count(len(audit.findings), "finding")
    findings = [f"{finding.kind}: {finding.entry}: {finding.detail}" for finding in audit.findings]
    return Page(f"Audit of {audit.op}: {verdict}", [f"Entries checked: {audit.entries}, {scope}.", *findings])

import dataclasses

import workbench as wb
from tests.support import ROW_SUM, run_cell


def test_an_audit_says_what_to_do_and_ends_with_its_conditions(tables, cache):
    wb.sweep(run_cell(ROW_SUM)["row_sum"], tokens=1, BLOCK=64, timer=lambda run, config: 1).export()
    audit = wb.audit(run_cell(ROW_SUM.replace("first + second", "second + first"))["row_sum"])
    headline, remedy, _, finding, conditions = repr(audit).splitlines()
    assert (headline, finding.split()[0]) == ("Audit of row_sum: 1 finding", "stale")
    assert "wb.sweep" in remedy
    assert conditions.startswith("Entries checked: 1")
    assert repr(dataclasses.replace(audit, findings=[])).splitlines() == ["Audit of row_sum: passed", conditions]

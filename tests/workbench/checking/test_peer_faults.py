"""Faults in released peers, which the built-in cases find with no help. A later release may mend them."""

import pytest

import workbench as wb
from workbench.common import version_of

pytestmark = pytest.mark.gpu


def faults(op, peer, version):
    impl = wb.ops[op][peer]
    if reason := impl._missing():
        pytest.skip(reason)
    if version_of(impl.requires) != version:
        pytest.skip(f"the fault is known in {peer} {version}, not in {version_of(impl.requires)}")
    found = []
    for case in impl.op.checks:
        try:
            wb.check(impl, thorough=False, **case)
        except wb.Mismatch as mismatch:
            found.append(mismatch)
        except (RuntimeError, AssertionError):
            continue  # it refuses the case
    return found


def test_sgl_kernel_drops_the_last_columns():
    (fault,) = [f for f in faults("sum_reduce", "sgl_kernel", "0.4.2.post2") if f.case["tokens"] == 257]
    assert (fault.index, fault.pattern) == ((0, 16), "the last 8 columns (from 16)")


def test_sglangs_router_drops_a_repeated_group_maximum():
    (fault,) = [
        f
        for f in faults("topk_route", "sglang triton", "0.5.23")
        if (f.case["model"], f.case["values"]) == ("deepseek-v3", "tied")
    ]
    assert fault.output == "logical_ids"


def test_xgrammar_reads_one_word_of_a_flat_mask():
    (fault,) = [f for f in faults("apply_bitmask", "xgrammar", "0.2.8") if f.case["flat"]]
    assert fault.index[0] >= 32

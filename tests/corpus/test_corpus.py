"""A quick part of the measurement that `tests.corpus.measure` makes in full."""

import ast
import inspect

import pytest

import workbench as wb
from tests.corpus import kernels, measure
from tests.corpus.kernels import CORPUS

QUICK = [name for name, entry in CORPUS.items() if entry.is_quick]


@pytest.mark.parametrize("name", QUICK)
def test_a_released_kernel_passes_and_its_mutants_do_not(name):
    original, *mutants = measure.measure(name, per_kind=1)
    assert not original["wb.check"], original["message"]
    # A change of less than 1% of the largest value can be one of rounding.
    gross = [row for row in mutants if row["changed"] == -1 or row["largest"] > 0.01]
    assert gross
    assert [row["mutant"] for row in gross if not row["wb.check"]] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CORPUS if name not in QUICK])
def test_a_released_kernel_passes(name):
    pytest.importorskip(CORPUS[name].package)
    assert wb.check(CORPUS[name].adopt())


@pytest.mark.parametrize("name", CORPUS)
def test_no_kernel_has_a_tolerance_of_its_own_or_a_long_set_up(name):
    (function,) = ast.parse(inspect.getsource(CORPUS[name].build)).body
    assert not {node.arg for node in ast.walk(function) if isinstance(node, ast.keyword)} & {"rtol", "atol", "compare"}
    set_up = [n for n in function.body if not isinstance(n, ast.Assign) and getattr(n, "name", "") != "reference"]
    assert sum(node.end_lineno - node.lineno + 1 for node in set_up) <= 5


@pytest.mark.gpu
def test_the_truncating_quantiser_of_sglang_is_caught():
    pytest.importorskip("sglang")
    with pytest.raises(wb.Mismatch, match="truncates"):
        wb.check(kernels.sglang_int8_per_group())

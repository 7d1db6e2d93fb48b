"""The check that `measure_large_batch` makes before it times an op, on batches that suit any machine."""

import pytest

import workbench as wb
from scripts._measuring import batch_parameter
from scripts.measure_large_batch import COLUMNS, require_right
from scripts.measure_unswept import CASES
from workbench.common import tensors_in


@pytest.mark.parametrize("name", CASES)
def test_auto_passes_and_one_wrong_element_does_not(name):
    op = wb.ops[name]
    case = op.cases[0] | {batch_parameter(op): 3} | ({"hidden": COLUMNS + 8} if "hidden" in op.cases[0] else {})
    right = op["auto"].function
    require_right(op, case, right)

    def wrong(**inputs):
        results = right(**inputs)
        output = next(iter(tensors_in([results, inputs.get("out"), inputs.get("logits")]).values()))
        output.view(-1)[-1] = -999
        return results

    with pytest.raises(wb.Mismatch):
        require_right(op, case, wrong)

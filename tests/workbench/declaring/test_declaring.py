import inspect
import random
from pathlib import Path

import pytest
import torch

import serving_kernels as sk
import workbench as wb
from tests.support import DEVICE, ROW_SUM, run_cell
from workbench.declaring import make_inputs, narrowed


def test_every_public_op_has_a_declaration_and_every_back_end_an_implementation():
    public = {name for name in sk.__all__ if name.islower() and callable(getattr(sk, name))}
    shipped = {name for name, op in wb.ops.items() if ".contrib." not in op.reference.__module__}
    # rebalance has no kernel, and fused_reduce is the second set of kernels behind sum_reduce.
    assert shipped == public - {"rebalance"} | {"fused_reduce"}
    for op in wb.ops.values():
        backends = [p.stem.removesuffix("_impl") for p in Path(inspect.getfile(op.reference)).parent.glob("*_impl.py")]
        assert backends
        assert {"auto", "torch eager", "torch.compile", *backends} <= op.impls.keys()


def test_inputs_are_seeded_on_the_device_and_leave_the_callers_streams_alone():
    op = wb.op(inputs=lambda: {"x": torch.randn(3) + random.random()}, name="same")(lambda x: x)
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (make_inputs(op, {}, seed)["x"] for seed in (0, 0, 1))
    assert (first.device.type, torch.equal(first, again), torch.equal(first, other)) == (DEVICE, True, False)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_narrowing_filters_known_values_and_adopts_new_ones():
    cases = wb.grid(model=["a", "b"], tokens=[1, 64], dtype=torch.float32)
    assert narrowed(cases, [], {"tokens": 64, "dtype": "float32"}) == [cases[1], cases[3]]
    assert narrowed(cases, [], {"model": "b", "tokens": [1, 7], "dtype": "bfloat16"}) == wb.grid(
        model="b", tokens=[1, 7], dtype=torch.bfloat16
    )
    with pytest.raises(ValueError, match="token is not a parameter of the cases, which have: model, tokens, dtype"):
        narrowed(cases, [], {"token": 1})
    with pytest.raises(ValueError, match="dtype is 'bf16'"):
        narrowed(cases, [], {"dtype": "bf16"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tokens=[1, 3]", "token=[1, 3]", r"the case \(token=1\) does not fit inputs"),
        ("tokens=[1, 3]", "tokens=[]", "tokens has no values"),
        ('writes=["out"]', 'writes="out"', "must be a list"),
        ('writes=["out"]', 'writes=["output"]', "writes 'output', but its inputs are: x, out"),
        ('writes=["out"], ', "", "changes out, so add it to writes"),
        ("BLOCK=[32, 64, 128]", "BLOK=[32]", "BLOK is swept, so tiled must take it"),
        ("BLOCK=[32, 64, 128]", "BLOCK=32", "must be a list of values"),
    ],
)
def test_a_bad_declaration_is_explained(old, new, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.check(run_cell(ROW_SUM.replace(old, new))["tiled"])


def test_bad_targets_are_explained():
    first, second = run_cell(ROW_SUM), run_cell(ROW_SUM)
    with pytest.raises(TypeError, match=r"need an op from @wb\.op"):
        wb.check(first["inputs"])
    with pytest.raises(ValueError, match="different ops"):
        wb.check(first["tiled"], second["tiled"])
    with pytest.raises(ValueError, match="config has BLOK"):
        wb.check(first["tiled"], config={"BLOK": 1})
    with pytest.raises(KeyError, match="there are: align_blocks, apply_bitmask"):
        wb.ops["softmax"]


def test_an_implementation_can_be_called_on_a_cpu():
    out = torch.empty(1, 4)
    run_cell(ROW_SUM)["tiled"](torch.ones(1, 2, 4), out, BLOCK=2)
    assert out.tolist() == [[2] * 4]


def test_show_source_takes_a_file(tmp_path):
    (tmp_path / "helper.cuh").write_text("constexpr int N = 1;\n")
    assert wb.show_source(tmp_path / "helper.cuh").data == "````c++\nconstexpr int N = 1;\n````"

"""`triton.autotune` kernels are checked, shown and swept as the autotuner would run them."""

import pytest
import torch

import workbench as wb
from tests.support import run_cell
from workbench.declaring import exact_fingerprint

CELL = """
import torch
import triton
import triton.language as tl

import workbench as wb


def clear(arguments):
    arguments["out"].zero_()


def prune(configs, arguments, **_):
    return [config for config in configs if config.kwargs["B"] >= arguments["n"]]


@triton.autotune(
    [triton.Config({"B": size}, pre_hook=clear) for size in (16, 64, 128)],
    key=["n"],
    prune_configs_by={"early_config_prune": prune},
)
@triton.heuristics({"IS_FULL": lambda arguments: arguments["n"] == arguments["B"]})
@triton.jit
def kernel(x, out, n, B: tl.constexpr, IS_FULL: tl.constexpr):
    i = tl.arange(0, B)
    inside = i < n
    if IS_FULL:
        inside = i >= 0
    tl.atomic_add(out + i, tl.load(x + i, inside) + 1, inside)


def add_one(x):
    kernel[(1,)](x, out := torch.empty_like(x), len(x))
    return out


mine = wb.adopt(add_one, lambda x: x + 1, torch.randn(40))
declared = wb.op(inputs=lambda: {"x": torch.randn(40)}, name="plus")(lambda x: x + 1).impl(add_one)
"""
LAST_IS_WRONG = CELL.replace("inside) + 1,", "inside) + (2 if B == 128 else 1),")


@pytest.mark.parametrize("name", ["mine", "declared"])
def test_pruning_hooks_and_heuristics_are_honoured(name):
    report = wb.check(run_cell(CELL)[name])
    assert report
    assert "Each of its 2 autotune configs was checked." in str(report)


@pytest.mark.parametrize("name", ["mine", "declared"])
def test_every_config_that_pruning_leaves_is_checked(name):
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(run_cell(LAST_IS_WRONG)[name])
    assert caught.value.config["B"] == 128


def test_the_configs_become_the_space_of_a_sweep(cache):
    mine = run_cell(LAST_IS_WRONG)["mine"]
    assert mine.space["B"] == [64, 128]
    frame = wb.sweep(mine).frame
    assert set(frame[frame.status == "rejected"].B.dropna()) == {128}
    assert wb.check(mine, config={"B": 64})


def test_assembly_and_trace_say_which_config_they_show():
    mine = run_cell(CELL)["mine"]
    assert wb.assembly(mine).config["B"] in ((64, 128) if torch.cuda.is_available() else (64,))
    assert wb.assembly(mine, B=128).config["B"] == 128
    assert "tensor<128xf32>" in wb.assembly(mine, B=128).kernels[0].ttir
    assert "B=64" in str(wb.trace(mine))
    assert "B=128" in str(wb.trace(mine, B=128))


@pytest.mark.gpu
def test_assembly_shows_the_config_that_the_autotuner_chooses():
    slow_first = CELL.replace("    i = tl.arange(0, B)\n", """    i = tl.arange(0, B)
    if B == 64:
        for _ in range(2000):
            tl.atomic_add(out, 0.0)
""")  # fmt: skip
    assert wb.assembly(run_cell(slow_first)["mine"]).config["B"] == 128


def test_a_config_that_cannot_compile_is_passed_over():
    source = CELL.replace("    i = tl.arange(0, B)\n", "    tl.static_assert(B != 64)\n    i = tl.arange(0, B)\n")
    assert "except for 1 that cannot launch" in str(wb.check(run_cell(source)["mine"]))


@pytest.mark.parametrize(("old", "new"), [("zero_()", "fill_(1)"), ('>= arguments["n"]', '> arguments["n"]')])
def test_a_stored_verdict_does_not_outlive_an_edit_to_a_hook_or_to_pruning(old, new):
    first, again, edited = (exact_fingerprint(run_cell(s)["add_one"]) for s in (CELL, CELL, CELL.replace(old, new)))
    assert first == again != edited

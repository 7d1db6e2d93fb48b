import math
import os

import pytest
import torch
from safetensors.torch import save_file

import serving_kernels as sk
import workbench as wb
from serving_kernels.moe.route import Rule, reference
from tests.support import ROW_SUM, run_cell
from workbench.checking import find_sanitizer


def doubling(**options):
    @wb.op(inputs=lambda n=40: {"x": torch.randn(3, n)}, **options)
    def double(x):
        return x * 2

    return double


@pytest.mark.parametrize("name", list(wb.ops))
def test_built_in_ops_pass(name):
    report = wb.check(wb.ops[name])
    assert {outcome.impl for outcome in report.outcomes if outcome.status == "passed"} >= {"auto", "triton"}
    assert [outcome.refused for outcome in report.outcomes if outcome.refused] == []


@pytest.mark.no_gpu
@pytest.mark.emulated
@pytest.mark.parametrize("name", [name for name, op in wb.ops.items() if "cuda" in op.impls])
def test_built_in_cuda_kernels_pass_in_the_emulator(name):
    assert wb.check(wb.ops[name]["cuda"], isolate=False, **wb.ops[name].checks[1])


@pytest.mark.parametrize("isolate", [False, True])
def test_a_kernel_and_its_helper_from_a_cell(isolate):
    assert wb.check(run_cell(ROW_SUM)["tiled"], isolate=isolate).passed == 2
    with pytest.raises(wb.Mismatch, match=r"tiled is wrong: out\[0, 0\]") as caught:
        wb.check(run_cell(ROW_SUM.replace("first + second", "first - second"))["tiled"], isolate=isolate)
    assert (caught.value.case, caught.value.config) == ({"tokens": 1, "hidden": 96}, {"BLOCK": 64})
    assert caught.value.plot().data[0].z == ([1.0] * 64,)


def test_a_peer_is_checked_through_its_adapter():
    op = doubling()
    backwards = op.peer(lambda x: (2 * x).flip(0), name="backwards", adapter=lambda peer, x: peer(x=x).flip(0))
    assert wb.check(backwards).passed == 1
    assert backwards(torch.arange(2.0)).tolist() == [2, 0]  # what is timed is the peer alone
    with pytest.raises(wb.Mismatch):
        wb.check(op.peer(lambda x: 3 * x, name="wrong", adapter=backwards.adapter))


def test_a_returned_buffer_is_marked_too():
    op = doubling()
    op.impl(lambda x: torch.empty_like(x), name="lazy")
    with pytest.raises(wb.Mismatch, match="still hold the marker"):
        wb.check(op)


def test_an_unwritten_element_that_should_be_nan_is_caught():
    op = wb.op(inputs=lambda: {"out": torch.empty(4)}, writes=["out"], name="nans")(lambda out: out.fill_(math.nan))
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(op.impl(lambda out: out, name="idle"))
    assert caught.value.variant == "second run"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.double() * 2, "is torch.float64"),
        (lambda x: x[:1] * 2, r"\[1, 40\]"),
        (lambda x: None, "returned 0 tensors"),
    ],
)
def test_the_kind_of_result_is_checked(wrong, message):
    with pytest.raises(wb.Mismatch, match=message):
        wb.check(doubling().impl(wrong, name="wrong"))


def test_an_update_in_place_is_applied_once():
    def inputs():
        return {"counts": torch.tensor([5, 0, 0]), "ids": torch.tensor([0, 0, 2])}

    @wb.op(inputs=inputs, writes=["counts"])
    def histogram(counts, ids):
        counts.index_add_(0, ids, torch.ones_like(ids))

    assert wb.check(histogram.impl(histogram.reference, name="adds")).passed
    with pytest.raises(wb.Mismatch, match=r"counts\[0\] is 2 but should be 7"):
        wb.check(histogram.impl(lambda counts, ids: histogram(counts.zero_(), ids), name="overwrites"))


def test_a_refused_layout_is_reported_and_is_not_wrong():
    op = doubling()

    @op.impl
    def picky(x):
        if not x.is_contiguous():
            raise ValueError("x must be <contiguous>")
        return x + x

    report = wb.check(picky)
    assert report.outcomes[0].refused == dict.fromkeys(["padded rows", "odd row strides"], "x must be <contiguous>")
    assert "refuses padded rows (x must be <contiguous>)" in repr(report)
    assert "&lt;contiguous&gt;" in report._repr_html_()


def test_a_check_that_ran_nothing_says_so():
    def declines(x):
        raise wb.Unsupported("not today")

    op = doubling()
    assert "nothing was run" in repr(wb.check(op.impl(declines)))
    absent = op.peer(op.reference, name="absent", requires="no_such_package.kernels")
    assert "left out (no_such_package is not installed)" in repr(wb.check(absent))


def test_a_launcher_that_ends_its_process_is_a_mismatch():
    with pytest.raises(wb.Mismatch, match="abort: the worker was ended by SIGABRT"):
        wb.check(doubling().impl(lambda x: os.abort(), name="fatal"), isolate=True)


def test_an_ops_own_comparison_decides():
    def roughly(got, expected, inputs):
        assert (got["result"] - expected["result"]).abs().max() < 0.5, "too far"

    op = doubling(compare=roughly)
    assert wb.check(op.impl(lambda x: 2 * x + 0.1, name="near")).passed
    with pytest.raises(wb.Mismatch, match="too far"):
        wb.check(op.impl(lambda x: 2 * x + 1, name="far"))


def test_an_ops_own_comparison_can_leave_a_case_to_the_default():
    op = doubling(compare=lambda got, expected, inputs: None if inputs["x"].shape[1] > 40 else NotImplemented)
    near = op.impl(lambda x: 2 * x + 0.1, name="near")
    assert wb.check(near, n=41).passed
    assert wb.check(op.impl(lambda x: x + x, name="right"), n=40).passed
    with pytest.raises(wb.Mismatch, match="elements"):
        wb.check(near, n=40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tolerances_are_tight(dtype):
    exact, step = torch.rand(4, 64, dtype=torch.float64) + 1, max(torch.finfo(dtype).eps, 1e-5)
    exact[3] *= 1000  # must not loosen the other rows
    wb.assert_close(exact.to(dtype), exact)
    nudged = exact.clone()
    nudged[1, 5] *= 1 + 3 * step
    with pytest.raises(wb.Mismatch) as caught:
        wb.assert_close(nudged.to(dtype), exact)
    assert caught.value.index == (1, 5)


@pytest.mark.parametrize(
    ("got", "expected"), [(2**53 + 1, 2**53), (math.nan, 1.0), (1.0, math.nan), (math.inf, -math.inf), (3e38, math.inf)]
)
def test_integers_and_non_finite_values_are_exact(got, expected):
    with pytest.raises(wb.Mismatch):
        wb.assert_close(torch.tensor([got]), torch.tensor([expected]))


@pytest.mark.parametrize(("gap", "accepted"), [(1e-7, True), (1e-4, False), (0.0, False)])
@pytest.mark.parametrize("groups", [1, 2])
def test_top_k_accepts_only_true_near_ties(gap, accepted, groups):
    logits, bias, rule = torch.zeros(1, 4), torch.tensor([gap, -1, 0, -1]), Rule(1, "sigmoid", groups)
    inputs = {"logits": logits, "bias": bias, "rule": rule, "post": sk.PostProcess()}
    expected = reference.topk_route(**inputs | {"logits": logits.double()})._asdict()
    second_best = torch.tensor([[2]], dtype=torch.int32)
    got = {"weights": torch.ones(1, 1), "ids": second_best, "logical_ids": second_best}
    if accepted:
        wb.ops["topk_route"].compare(got, expected, inputs)
    else:
        with pytest.raises(wb.Mismatch, match=r"logical_ids\[0, 0\] is 2 but should be 0"):
            wb.ops["topk_route"].compare(got, expected, inputs)


def test_tensors_saved_from_a_real_run(tmp_path):
    cell = run_cell(ROW_SUM.replace("first + second", "tl.minimum(first + second, 1000.0)"))
    x = torch.randn(5, 2, 40)
    x[3, 0, 7] = 5000
    save_file({"x": x}, tmp_path / "run.safetensors")
    assert wb.check(cell["tiled"]).passed
    with pytest.raises(wb.Mismatch, match=r"out\[3, 7\] is 1000"):
        wb.check(cell["tiled"], tensors=tmp_path / "run.safetensors")
    assert "Generated: out" in repr(wb.check(run_cell(ROW_SUM)["tiled"], tensors=tmp_path / "run.safetensors"))

    save_file({"hidden_states": x}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="has 'hidden_states', but the tensors of row_sum are: x, out"):
        wb.check(cell["tiled"], tensors=tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="not a safetensors file"):
        wb.check(cell["tiled"], tensors=__file__)


@pytest.mark.no_gpu
def test_large_cases_are_skipped_without_a_gpu_and_it_says_so():
    report = wb.check(run_cell(ROW_SUM)["tiled"], tokens=[2, 500, 10**9])
    assert "passed 1 case in the interpreter; skipped 2 cases too large" in repr(report)
    with pytest.raises(sk.runtime.NoGpuError):
        wb.check(wb.ops["sum_reduce"], sanitize=True)


@pytest.mark.no_gpu
def test_a_kernel_that_only_the_interpreter_accepts_fails():
    cell = run_cell(ROW_SUM.replace("    return first + second", "    return eval('first + second')"))
    with pytest.raises(Exception, match=r"at \d+:\d+"):
        wb.check(cell["tiled"])


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()])
def test_a_launcher_that_waits_for_the_gpu_is_reported_and_does_no_harm(wait):
    op = doubling(cases=wb.grid(n=[4, 8]))
    report = wb.check(op.impl(lambda x: (wait(x), 2 * x)[1], name="waits"), op.impl(op.reference, name="fine"))
    assert [list(outcome.refused) for outcome in report.outcomes] == [["graph replay"], []] * 2


@pytest.mark.gpu
@pytest.mark.skipif(not find_sanitizer(), reason="compute-sanitizer is not installed")
def test_the_sanitizer_finds_a_stray_read_that_leaves_the_result_right():
    tiled = run_cell(ROW_SUM.replace("tl.load(row + slot_stride, inside)", "tl.load(row + slot_stride)"))["tiled"]
    assert wb.check(tiled).passed
    with pytest.raises(wb.Mismatch, match=r"(?s)Invalid __global__ read.*tokens=1"):
        wb.check(tiled, sanitize=True)


@pytest.mark.parametrize("masked", [1, 48, 60])
def test_a_masks_large_values_do_not_excuse_the_rest_of_the_row(masked):
    exact = torch.randn(2, 64, dtype=torch.float64)
    exact[:, :masked] -= 1e9
    wb.assert_close(exact.float(), exact)
    with pytest.raises(wb.Mismatch):
        wb.assert_close(exact.float() + 1e-3, exact)


def test_an_op_can_widen_its_tolerance():
    with pytest.raises(wb.Mismatch, match=r"0\.01% too large on average: a scale is off"):
        wb.check(doubling().impl(lambda x: 2.0002 * x, name="near"))
    assert wb.check(doubling(rtol=1e-3).impl(lambda x: 2.0002 * x, name="near")).passed


def test_a_users_top_k_may_break_ties_its_own_way_and_no_more():
    op = wb.op(inputs=lambda: {"x": torch.randn(16, 64).round()}, name="top")(lambda x: x.topk(8).indices)

    def last_first(x):
        return (63 - x.flip(1).sort(descending=True, stable=True).indices)[:, :8]

    assert wb.check(op.impl(last_first)).passed
    for wrong in (
        lambda x: last_first(x)[:, [0, 1, 2, 3, 4, 5, 6, 6]],
        lambda x: last_first(-x),
        lambda x: last_first(x) - 64,
    ):
        with pytest.raises(wb.Mismatch):
            wb.check(op.impl(wrong, name="wrong"))


def test_bool_inputs_and_returned_numbers():
    op = wb.op(inputs=lambda: {"ok": torch.rand(3, 5) < 2}, name="negate")(lambda ok: (~ok, len(ok)))
    assert wb.check(op.impl(op.reference, name="same")).passed
    with pytest.raises(wb.Mismatch, match="is -5 but should be 3"):
        wb.check(op.impl(lambda ok: (~ok, -5), name="miscounts"))


def test_an_output_that_overlaps_another_argument_is_refused():
    def inputs(shift):
        buffer = torch.randn(16)
        return {"x": buffer[:8], "out": buffer[shift : shift + 8]}

    op = wb.op(inputs=inputs, writes=["out"], cases=wb.grid(shift=[8, 4]), name="copy")(lambda x, out: out.copy_(x))
    assert wb.check(op.impl(op.reference, name="same"), shift=8).passed
    with pytest.raises(ValueError, match="out is written and overlaps x"):
        wb.check(op, shift=4)


def test_a_keyword_sets_a_config_parameter():
    ragged = run_cell(ROW_SUM.replace("triton.cdiv(x.shape[2], BLOCK)", "x.shape[2] // BLOCK"))["tiled"]
    assert wb.check(ragged, BLOCK=32, tokens=1).passed == 1
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(ragged.op, BLOCK=128)
    assert caught.value.config == {"BLOCK": 128}
    with pytest.raises(ValueError, match="BLOCK is given twice"):
        wb.check(ragged, BLOCK=32, config={"BLOCK": 64})


def test_conditions_come_last_in_small_print():
    op = doubling()
    report = wb.check(op.impl(lambda x: x + x, name="right"), isolate=False)
    assert repr(report).splitlines()[-1].startswith("right: passed 1 case")
    assert 'opacity:.75">right: passed' in report._repr_html_()
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(op.impl(lambda x: x, name="wrong"), isolate=False)
    first_words = [line.split()[0] for line in str(caught.value).splitlines()]
    assert first_words == ["wrong", "pattern:", "result", *["#" * 40] * 3, "case:", "variant:"]
    assert 'opacity:.75">  case:' in caught.value._repr_html_()

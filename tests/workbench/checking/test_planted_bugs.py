import pytest
import torch

import workbench as wb
from tests.workbench.checking.planted import banner, reducer, router

SMALL_MASKS = {"rows": [2, 5]}
QWEN = {"model": "qwen3", "tokens": [5, 64]}


@pytest.mark.parametrize(("impl", "case"), [(reducer, {}), (banner, SMALL_MASKS), (router, QWEN)])
def test_the_kernels_pass_without_their_bugs(impl, case):
    assert wb.check(impl, **case).passed


@pytest.mark.parametrize(
    ("bug", "variant", "said"),
    [
        ("rounds the grid down", "as given", "pattern: the last column\n"),
        ("drops the last row", "as given", "pattern: the last row\n"),
        ("first row only", "as given", "pattern: every row after the first\n"),
        ("skips odd columns", "as given", "pattern: one column in 2 from 1\n"),
        ("writes nothing", "as given", "260 of 260 elements are wrong: they were never written"),
        ("adds to the output", "as given", "still hold the marker"),
        ("forgets the scale", "as given", "each by a factor of about 0."),
        ("skips a slot", "as given", "pattern: everywhere"),
        ("sums in bf16", "as given", "pattern: scattered"),
        ("changes its input", "as given", "this input was changed"),
        ("stores one too many", "as given", "out"),
        ("assumes contiguous", "padded rows", "outside out were overwritten, first between its rows"),
        ("mixes up strides", "padded rows", "refuse it by raising ValueError"),
    ],
)
def test_reduce_bugs(bug, variant, said):
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(reducer, config={"BUG": bug})
    assert caught.value.variant == variant
    assert said in str(caught.value)
    assert f"BUG={bug}" in str(caught.value)
    assert "tokens=4, hidden=65" in str(caught.value)


def test_assumed_alignment():
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(reducer, config={"BUG": "assumes alignment"}, hidden=64)
    assert caught.value.variant in ("odd row strides", "misaligned storage")


def test_an_error_of_a_few_bits_in_fp32_results_that_differs_between_runs():
    with pytest.raises(wb.Mismatch, match="two runs on the same inputs differ"):
        wb.check(reducer, config={"BUG": "unrepeatable"}, dtype=torch.float32)


def test_bf16_precision_in_an_fp32_result():
    with pytest.raises(wb.Mismatch):
        wb.check(reducer, config={"BUG": "rounds twice"}, dtype=torch.float32)


@pytest.mark.parametrize("bug", ["bit order", "sign bit", "adds -inf", "large, not infinite", "keeps the tail"])
def test_bitmask_bugs(bug):
    with pytest.raises(wb.Mismatch, match=r"logits\[\d+, \d+\] is"):
        wb.check(banner, config={"BUG": bug}, **SMALL_MASKS)


@pytest.mark.parametrize(
    ("bug", "output", "values"),
    [
        ("ranks in bf16", "logical_ids", "normal"),
        ("higher id wins", "logical_ids", "tied"),
        ("ignores NaN", "logical_ids", "non-finite"),
        ("large epsilon", "weights", "tied"),
    ],
)
def test_router_bugs(bug, output, values):
    with pytest.raises(wb.Mismatch) as caught:
        wb.check(router, config={"BUG": bug}, values=values, **QWEN)
    assert caught.value.output == output


@pytest.mark.gpu
def test_a_launch_on_the_wrong_stream():
    def default_stream(**inputs):
        with torch.cuda.stream(torch.cuda.default_stream()):
            reducer.function(**inputs)

    with pytest.raises(wb.Mismatch) as caught:
        wb.check(wb.Impl(reducer.op, "default_stream", default_stream))
    assert caught.value.variant == "side stream"


@pytest.mark.gpu
def test_a_value_frozen_into_a_graph():
    seen = {}

    def remembering(x, out, scale):
        if not torch.cuda.is_current_stream_capturing():
            seen["scale"] = scale.item()
        reducer.function(x, out, torch.full_like(scale, seen["scale"]))

    with pytest.raises(wb.Mismatch) as caught:
        wb.check(wb.Impl(reducer.op, "remembering", remembering))
    assert caught.value.variant == "graph replay"

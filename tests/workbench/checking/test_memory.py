"""A check on a machine that is short of memory."""

from unittest import mock

import pytest
import torch

import workbench as wb
from serving_kernels.graphs import CaptureError
from workbench.checking import _comparison, _tolerance
from workbench.common import is_out_of_memory
from workbench.timing import _flops


def fill_the_gpu():
    raise torch.OutOfMemoryError("the GPU is full")


def fill_the_host():
    torch.empty(2**60, dtype=torch.uint8, device="cpu")


def fail_in_the_driver():
    raise RuntimeError("Triton Error [CUDA]: out of memory")


def doubling():
    @wb.op(inputs=lambda: {"x": torch.randn(3, 40)})
    def double(x):
        return x * 2

    return double


SHORTAGES = pytest.mark.parametrize(
    ("exhaust", "message"),
    [(fill_the_gpu, "the GPU is full"), (fill_the_host, "allocate"), (fail_in_the_driver, "out of memory")],
)


@SHORTAGES
def test_running_out_in_another_layout_is_not_a_refusal(exhaust, message):
    @doubling().impl
    def copying(x):
        if not x.is_contiguous():
            exhaust()
        return x + x

    with pytest.raises(RuntimeError, match=message) as caught:
        wb.check(copying, isolate=False)
    assert "This happened in the run with padded rows." in caught.value.__notes__


@SHORTAGES
def test_running_out_in_the_reference_does_not_turn_the_markers_off(exhaust, message):
    @wb.op(inputs=lambda: {"out": torch.zeros(3, 40)}, writes=["out"])
    def clear(out):
        if out.any():
            exhaust()
        out.zero_()

    @clear.impl
    def idle(out):
        pass

    with pytest.raises(RuntimeError, match=message):
        wb.check(idle, isolate=False)


@SHORTAGES
def test_running_out_while_working_out_the_tolerance_is_not_a_mismatch(monkeypatch, exhaust, message):
    @wb.op(inputs=lambda: {"x": torch.randn(16, 256, dtype=torch.bfloat16)})
    def gram(x):
        return (x @ x.T).float()

    rounded = gram.impl(lambda x: (x @ x.T).float() * (1 + 2**-14), name="rounded")
    assert wb.check(rounded, isolate=False).passed
    monkeypatch.setattr(_tolerance.Shadowed, "run", lambda *_: exhaust())
    with pytest.raises(RuntimeError, match=message):
        wb.check(rounded, isolate=False)


@SHORTAGES
def test_running_out_in_float64_does_not_make_an_exact_kernel_wrong(exhaust, message):
    @wb.op(inputs=lambda: {"x": torch.full((3, 40), 1e-9)}, rtol=1e-3, atol=0)
    def shift_back(x):
        """In fp32 the sum loses `x`."""
        if x.dtype == torch.float64 and is_full:
            exhaust()
        return (x + 1) - 1

    exact, rounded = shift_back.impl(lambda x: x.clone(), name="exact"), shift_back.impl(lambda x: 0 * x, name="zero")
    is_full = False
    assert wb.check(exact, isolate=False).passed
    is_full = True
    assert wb.check(rounded, isolate=False).passed
    with pytest.raises(torch.OutOfMemoryError, match=r"in float64.*120 of 120"):
        wb.check(exact, isolate=False)


@pytest.mark.parametrize(
    ("text", "error"), [("out of memory", torch.OutOfMemoryError), ("an illegal memory access", wb.Mismatch)]
)
def test_a_worker_whose_gpu_is_full_does_not_blame_the_kernel(text, error):
    @doubling().impl
    def losing_the_context(x):
        def synchronize():
            raise RuntimeError(f"CUDA error: {text}")

        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
        return x + x

    with pytest.raises(error, match=text):
        wb.check(losing_the_context, isolate=True, thorough=False)


@SHORTAGES
def test_running_out_while_measuring_the_peak_is_not_taken_for_a_missing_type(monkeypatch, exhaust, message):
    def unsupported():
        raise RuntimeError("this type needs a newer GPU")

    monkeypatch.setattr(torch.cuda, "Event", lambda **_: mock.Mock(elapsed_time=lambda end: 2.0))
    monkeypatch.setattr(torch, "randn", lambda *_, **__: None)
    monkeypatch.setattr(_flops, "keep_gpu_busy", lambda **_: None)
    monkeypatch.setattr(_flops, "_products", mock.Mock(side_effect=[[unsupported, int], [exhaust, int]]))
    assert _flops._tflops("8-bit", 1000, 1000, 1000) == 1
    with pytest.raises(RuntimeError, match=message):
        _flops._tflops("8-bit", 1000, 1000, 1000)


@pytest.mark.parametrize(("cause", "is_full"), [(torch.OutOfMemoryError(), True), (RuntimeError("it waits"), False)])
def test_a_failed_capture_is_judged_by_its_cause(cause, is_full):
    error = CaptureError("it cannot be captured")
    error.__cause__ = cause
    assert is_out_of_memory(error) is is_full


@pytest.mark.parametrize("shape", [(500,), (37, 40), (5, 7, 16), (3, 300), (90, 4)])
def test_comparing_in_blocks_finds_the_same_elements(monkeypatch, shape):
    torch.manual_seed(0)
    scales = 10 ** torch.randint(-3, 4, (*shape[:-1], 1)).double()  # so that each row has a tolerance of its own
    expected = torch.randn(shape, dtype=torch.float64) * scales
    got = (expected + 2e-5 * scales * torch.randn(shape)).float()
    whole = _comparison.wrong_elements(got, expected)
    assert 0 < whole.sum() < whole.numel()
    monkeypatch.setattr(_comparison, "_MAX_ELEMENTS_AT_ONCE", 100)
    assert torch.equal(_comparison.wrong_elements(got, expected), whole)

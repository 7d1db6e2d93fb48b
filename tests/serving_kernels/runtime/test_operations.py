"""The interpreter gives what a GPU gives, operation by operation."""

import numpy as np
import pytest
import torch

from tests.serving_kernels.runtime.operations import OPERATIONS, RECORDING, Operation, operands, run


def known_differences(operation):
    """The inputs whose results are undefined, or wrong on the GPU itself."""
    x = operands(operation)[0].double()
    if operation.target == "u8" and operation.source != "u8":  # one that overflows also spoils its neighbour
        return (x >= 256).view(-1, 2).any(1).repeat_interleave(2)
    if (operation.source, operation.target) == ("e5m2", "bf16"):  # Triton's own conversion makes them finite
        return ~x.isfinite()
    if operation.expression == "libdevice.cbrt(x)":  # NaN for a subnormal number
        return (x != 0) & (x.abs() < 2**-126)
    return x.isnan() & ("clamp" in operation.expression)


def assert_same(operation, interpreted, on_gpu):
    """Exact operations must agree on the sign of zero too. A NaN's other bits may differ."""
    compared = ~known_differences(operation)
    if not interpreted.is_floating_point():
        return torch.testing.assert_close(interpreted[compared], on_gpu[compared])
    ours, theirs = interpreted.double()[compared], on_gpu.double()[compared]
    is_absolute = operation.values == "normal" or "sum" in operation.expression  # the errors of sums and fast functions
    slack = operation.error if is_absolute else 2**-126 * bool(operation.error)
    torch.testing.assert_close(ours, theirs, rtol=operation.error, atol=slack, equal_nan=True)
    if not operation.error and operation.expression not in ("-x", "x % y"):  # those signs depend on Triton's version
        torch.testing.assert_close(ours.nan_to_num(1).signbit(), theirs.nan_to_num(1).signbit())


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_against_a_gpu_or_its_recording(operation):
    interpreted = run(operation, "cpu")
    if torch.cuda.is_available():
        on_gpu = run(operation, "cuda")
    else:
        on_gpu = torch.from_numpy(np.load(RECORDING)[operation.name]).view(interpreted.dtype)
    assert_same(operation, interpreted, on_gpu)


def test_a_cast_to_fp8_rounds_to_nearest_even():
    results = run(Operation("x", "fp32", "e4m3"), "cpu").float()
    assert results[[5, 6, 7, 9, 45]].tolist() == [2, 32, 1, 2**-8, -8]  # of 1.97, 31.5, 1.0625, 0.003 and -7.9

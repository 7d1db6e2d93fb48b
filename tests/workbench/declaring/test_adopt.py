import pytest
import torch
import triton
import triton.language as tl

import serving_kernels as sk
import workbench as wb
from tests.support import run_cell


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


def scale(source, target, factor=2.0):
    """As released launchers are: it insists on a GPU, asks about it, and takes contiguous tensors for granted."""
    assert source.is_cuda
    assert torch.cuda.get_device_properties(source.device).multi_processor_count > 1
    with torch.cuda.device(source.device):
        scale_kernel[(triton.cdiv(source.numel(), 64),)](source, target, source.numel(), factor, 64)


def reference(x, out, factor=2.0):
    out.copy_(x * factor)


def adopted(launcher=scale, **options):
    return wb.adopt(launcher, reference, torch.randn(3, 50), torch.zeros(3, 50), factor=3.0, **options)


def test_one_call_is_enough_for_every_command(cache):
    mine = adopted()
    assert (mine.name, mine.op.writes) == ("scale", ("out",))
    assert wb.check(mine)
    assert "scale_kernel" in str(wb.trace(mine))
    assert wb.assembly(mine).kernels[0].name == "scale_kernel"
    assert "Timings of scale" in str(wb.bench(mine, peers=False))
    assert "0 rejected" in str(wb.sweep(mine))
    assert torch.cuda.is_available() or not torch.zeros(1).is_cuda


def test_a_cells_reference_is_compiled_as_a_peer_in_the_worker():
    cell = run_cell("import torch\ndef reference(x):\n    return torch.relu(x)")
    assert wb.check(wb.adopt(torch.relu, cell["reference"], torch.randn(4)).op["torch.compile"], isolate=True)


def test_a_wrong_launcher_is_caught():
    with pytest.raises(wb.Mismatch, match=r"by a factor of about 0\.667"):
        wb.check(adopted(lambda x, out, factor: scale(x, out)))


def test_another_layout_is_only_a_note():
    assert "wrong or crashes on padded rows, odd row strides, transposed inputs" in str(wb.check(adopted()))
    assert wb.check(adopted(contiguous=True)).notes == []


def test_the_example_keeps_its_layout_and_is_not_changed():
    def double(x):
        assert x.stride() == (1, 8)
        x.mul_(2)

    example = torch.ones(5, 8)[:, :3].T
    assert wb.check(wb.adopt(double, lambda x: x.add_(x), example))
    assert (example == 1).all()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.bool])
def test_an_example_of_any_dtype_reaches_the_worker(dtype):
    assert wb.check(wb.adopt(lambda x: x.half().float(), lambda x: x.float(), torch.arange(8).to(dtype)))


def test_an_argument_counts_as_written_even_if_its_values_stay():
    assert wb.adopt(torch.relu_, lambda x: x.clamp_(min=0), torch.ones(4)).op.writes == ("x",)


def test_an_argument_that_only_the_launcher_changes_is_a_mismatch():
    with pytest.raises(wb.Mismatch, match="this input was changed"):
        wb.check(wb.adopt(lambda x: x.mul_(2).clone(), lambda x: x * 2, torch.randn(4)))


def test_further_results_are_reported_as_unchecked():
    report = wb.check(wb.adopt(lambda x: (x * 2, x.sum()), lambda x: x * 2, torch.randn(4)))
    assert "1 of them went unchecked" in str(report)


@pytest.mark.no_gpu
def test_a_launcher_that_avoids_its_kernel_on_a_cpu_is_reported():
    def launcher(x, out, factor):
        (scale if x.device.type == "cuda" else reference)(x, out, factor)

    assert "launched no Triton kernel" in str(wb.check(adopted(launcher)))


@pytest.mark.no_gpu
def test_a_launcher_that_cannot_be_told_of_a_gpu_is_reported_with_its_line():
    def launcher(x, out, factor):
        assert x.device.type == "cuda"

    assert 'its launcher needs a GPU: assert x.device.type == "cuda"' in str(wb.check(adopted(launcher)))


def test_a_keyword_that_the_launcher_takes_is_an_argument():
    def close(x, atol):
        return x.abs() < atol

    assert wb.adopt(close, close, torch.randn(4), atol=0.5).op.atol is None


def test_a_shipped_op_can_be_adopted():
    assert wb.check(wb.adopt(sk.sum_reduce, lambda x: x.sum(1), torch.randn(3, 2, 40)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((scale_kernel, reference, torch.ones(1)), "needs its grid"),
        ((scale, torch.ones(1)), "reference is Tensor but must be a function"),
        ((scale, reference, torch.ones(1)), "must take the example's arguments.*'out'"),
        ((scale, reference, 1, 2), "has no tensor"),
    ],
)
def test_a_mistaken_call_is_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.adopt(*arguments)


def test_listed_configs_replace_the_product(cache):
    op = wb.op(inputs=lambda: {"x": torch.randn(4)}, name="double")(lambda x: x * 2)

    def launch(x, *, BM=1, BN=1, num_warps=1):
        return x * 2

    listed = op.impl(launch, configs=[{"BM": 1, "BN": 1}, {"BM": 2, "BN": 4}], num_warps=[1, 2])
    frame = wb.sweep(listed).frame
    tried = set(zip(frame.BM, frame.BN, frame.num_warps, strict=True))
    assert tried == {(1, 1, 1), (1, 1, 2), (2, 4, 1), (2, 4, 2)}
    with pytest.raises(TypeError, match="must be a list of dicts"):
        op.impl(launch, configs={"BM": [1]})
    with pytest.raises(ValueError, match="BK is swept"):
        op.impl(launch, configs=[{"BK": 1}])

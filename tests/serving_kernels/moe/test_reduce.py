import itertools
import math
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import serving_kernels as sk
import workbench as wb
from serving_kernels.runtime.cuda import pack_width
from tests.support import FLOATS, backends, gpu_backends, kernels, shifted

GRID = {"tokens": [1, 2, 16, 63, 128, 129, 257, 1024], "hidden": [256, 1000, 2048, 2880, 4096, 7168]}


@backends
@pytest.mark.parametrize("dtype", FLOATS)
def test_adds_in_fp32_and_rounds_once(backend, device, dtype):
    x = torch.tensor([[[4096.0, 1.5], [1, -0.25], [-4096, 0]]], dtype=dtype, device=device)
    total = sk.sum_reduce(x, scale=2, backend=backend)
    assert (total.tolist(), total.dtype) == ([[2, 2.5]], dtype)


@backends
@pytest.mark.parametrize("hidden", [1, 7, 24, 1025])
@pytest.mark.parametrize(("x_offset", "out_offset"), [(0, 0), (1, 0), (0, 1)])
def test_tails_and_unaligned_pointers(backend, device, hidden, x_offset, out_offset):
    tokens = 257 if device == "cuda" else 3
    x, _ = shifted(torch.ones(tokens, 3, hidden, dtype=torch.bfloat16, device=device), offset=x_offset)
    out, buffer = shifted(torch.full_like(x[:, 0], math.nan), offset=out_offset)
    assert sk.sum_reduce(x, scale=0.5, out=out, backend=backend) is out
    assert buffer.tolist() == [7] * out_offset + [1.5] * out.numel() + [7] * 8


@backends
@pytest.mark.parametrize("shape", [(0, 2, 24), (2, 0, 24), (2, 2, 0)])
def test_empty_dimensions(backend, device, shape):
    out = torch.full(shape[::2], math.nan, device=device)
    sk.sum_reduce(torch.ones(shape, device=device), out=out, backend=backend)
    assert torch.equal(out, torch.zeros_like(out))


@kernels
@given(
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(1, 1100),
    st.sampled_from(FLOATS),
    st.integers(0, 8),
    st.booleans(),
)
def test_every_back_end_gives_the_same_bits(backend, device, tokens, top_k, hidden, dtype, padding, slots_first):
    x, _ = shifted(torch.randn(tokens, top_k, hidden, device=device).to(dtype), padding)
    if slots_first:
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
    expected = sk.sum_reduce(x, scale=0.3, backend="reference")
    wb.assert_close(expected, x.double().sum(1) * 0.3)
    out, buffer = shifted(torch.empty_like(expected), padding // 2)
    assert torch.equal(sk.sum_reduce(x, scale=0.3, out=out, backend=backend), expected)
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("top_k", [2, 3, 4, 8, 9])
def test_the_whole_grid(dtype, top_k):
    for tokens, hidden, scale in itertools.product(*GRID.values(), [0.0, 0.3]):
        x = torch.randn(tokens, top_k, hidden, dtype=dtype, device="cuda")
        expected = sk.sum_reduce(x, scale=scale, backend="reference")
        wb.assert_close(expected, x.double().sum(1) * scale)
        for backend in ("triton", "cuda", "auto"):
            out = torch.full_like(expected, math.nan)
            assert torch.equal(sk.sum_reduce(x, scale=scale, out=out, backend=backend), expected), (x.shape, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("top_k", [2, 3, 4, 8, 9])
def test_agrees_with_sgl_kernel(dtype, top_k):
    sgl_kernel = pytest.importorskip("sgl_kernel", reason="the peer sgl_kernel is not installed")
    # Its bf16 path drops the last 8 columns of other widths: see test_peer_faults.py.
    widths = [hidden for hidden in GRID["hidden"] if hidden % 16 == 0]
    for tokens, hidden, scale in itertools.product(GRID["tokens"], widths, [0.0, 0.3]):
        x = torch.randn(tokens, top_k, hidden, dtype=dtype, device="cuda")
        theirs = torch.full_like(x[:, 0], math.nan).contiguous()
        sgl_kernel.moe_sum_reduce(x, theirs, scale)
        wb.assert_close(sk.sum_reduce(x, scale=scale), theirs)


@gpu_backends
def test_more_tokens_than_a_grid_axis_and_offsets_past_32_bits(backend, device):
    assert (sk.sum_reduce(torch.ones(70_000, 2, 8, dtype=torch.float16, device="cuda"), backend=backend) == 2).all()
    x = torch.zeros(38_000, 8, 7168, dtype=torch.bfloat16, device="cuda")
    x[-1] = 1
    total = sk.sum_reduce(x, backend=backend)
    assert (total[-1] == 8).all()
    assert not total[:-1].any()


@gpu_backends
def test_a_chain_of_dependent_launches_sees_each_result(backend, device):
    buffers = torch.zeros(2, 64, 1, 4096, device="cuda")

    def chain():
        for step in range(40):
            sk.sum_reduce(buffers[step % 2], scale=2, out=buffers[1 - step % 2, :, 0], backend=backend)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    buffers[0] = 1
    graph.replay()
    assert (buffers[0] == 2.0**40).all()


@pytest.mark.gpu
def test_from_a_new_thread():
    x, results = torch.ones(2, 5, 8, device="cuda"), []
    thread = threading.Thread(target=lambda: results.append(sk.sum_reduce(x, backend="cuda")))
    thread.start()
    thread.join()
    assert (results[0] == 5).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@gpu_backends
def test_runs_on_the_tensors_own_device(backend, device):
    assert (sk.sum_reduce(torch.ones(2, 2, 8, device="cuda:1"), backend=backend) == 2).all()
    assert torch.cuda.current_device() == 0


def test_loads_are_as_wide_as_the_layout_allows():
    x, out = torch.empty(4, 2, 64, dtype=torch.bfloat16), torch.empty(4, 64, dtype=torch.bfloat16)
    layouts = [(x, out), (x[..., :60], out[:, :60]), (shifted(x, offset=2)[0], out), (x, shifted(out, padding=1)[0])]
    assert [pack_width(*layout) for layout in layouts] == [8, 4, 2, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 8)}, ValueError, "x has shape"),
        ({"x": torch.zeros(2, 2, 8, dtype=torch.int32)}, TypeError, "x is torch.int32"),
        ({"out": torch.zeros(2, 7)}, ValueError, r"out has shape \[2, 7\] but x reduces to \[2, 8\]"),
        ({"out": torch.zeros(2, 8).half()}, TypeError, "out is torch.float16"),
        ({"out": torch.zeros(8).expand(2, 8)}, ValueError, "rows overlap"),
        ({"out": torch.zeros(2, 8, device="meta")}, ValueError, "out is on meta"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale is Tensor"),
        ({"backend": "cuda"}, sk.runtime.NoGpuError, "needs tensors on a GPU"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sk.sum_reduce(**{"x": torch.zeros(2, 2, 8)} | change)


def test_out_may_share_a_buffer_with_x_but_not_overlap_it():
    buffer = torch.ones(3, 3, 4)
    assert sk.sum_reduce(buffer[:, :2], out=buffer[:, 2]).tolist() == [[2] * 4] * 3
    for out in (buffer.view(9, 4)[3:6], buffer[:, 1]):
        with pytest.raises(ValueError, match="out overlaps x"):
            sk.sum_reduce(buffer[:, :2], out=out)

"""`sum_reduce` with weights, ids, rows or a shared expert."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import serving_kernels as sk
import workbench as wb
from tests.support import FLOATS, backends, gpu_backends, kernels, shifted

NAN = math.nan


def reduce(device, backend, x, **arguments):
    tensors = {k: torch.tensor(v, device=device) if isinstance(v, list) else v for k, v in arguments.items()}
    return sk.sum_reduce(torch.tensor(x, device=device), backend=backend, **tensors).tolist()


@backends
def test_the_scale_leaves_the_shared_expert_alone(backend, device):
    total = reduce(device, backend, [[[1.0, 2], [4, 8]]], weights=[[0.5, 0.25]], scale=2, shared=[[100.0, 200]])
    assert total == [[103, 206]]


@backends
def test_absent_slots_and_their_weights_may_hold_nan(backend, device):
    x = [[[NAN], [3.0]], [[math.inf], [NAN]]]
    assert reduce(device, backend, x, ids=[[-1, 0], [-1, -5]], weights=[[NAN, 2], [0, NAN]]) == [[6], [0]]


@backends
def test_rows_that_are_not_in_x_are_never_read(backend, device):
    x, rows = [[NAN], [1.0], [10]], [[2, 1], [-1, 1], [3, 2**32 + 1], [2, 2]]
    assert reduce(device, backend, x, rows=rows) == [[11], [1], [0], [20]]
    assert reduce(device, backend, x, rows=[[0, 2]], ids=[[-1, 4]]) == [[10]]


@backends
@pytest.mark.parametrize(("router_scale", "shared_weight", "reduce_scale"), [(4, 1, 1), (1, 0.25, 4)])
def test_a_shared_slot_counts_once_wherever_the_scale_is(backend, device, router_scale, shared_weight, reduce_scale):
    logits = torch.tensor([[0.1, 0.6, 0.05, 0.2]], device=device).logit()
    post, x = sk.PostProcess(shared_experts=1, shared_weight=shared_weight), [[[1.0], [1], [10]]]
    for renormalize, expected in ((True, 14), (False, 13.2)):
        options = {"scoring": "sigmoid", "renormalize": renormalize, "scale": router_scale, "backend": backend}
        weights = sk.topk_route(logits, 2, post=post, **options).weights
        assert reduce(device, backend, x, weights=weights, scale=reduce_scale) == [[pytest.approx(expected)]]


@backends
def test_a_rank_with_no_rows_still_gives_the_shared_expert(backend, device):
    with torch.device(device):
        x, rows, shared = torch.ones(0, 24), torch.full((3, 2), -1), torch.randn(3, 24)
    assert torch.equal(sk.sum_reduce(x, rows=rows, shared=shared, backend=backend), shared)
    assert torch.equal(sk.sum_reduce(x, rows=rows[:, :0], shared=shared, backend=backend), shared)
    assert sk.sum_reduce(x, rows=rows[:0], backend=backend).shape == (0, 24)


@backends
def test_out_may_be_shared_itself(backend, device):
    shared = torch.ones(2, 1025, device=device)
    sk.sum_reduce(torch.ones(2, 3, 1025, device=device), shared=shared, out=shared, backend=backend)
    assert (shared == 4).all()


@kernels
@given(
    st.sampled_from([1, 3, 8, 35]),
    st.sampled_from([1, 24, 1032]),
    st.sampled_from(FLOATS),
    st.sets(st.sampled_from(["weights", "ids", "rows", "shared"]), min_size=1),
    st.sampled_from([0, 0, 1, 8]),
)
def test_every_back_end_gives_the_same_bits(backend, device, top_k, hidden, dtype, given, padding):
    with torch.device(device):
        x, shared = torch.randn(3, top_k, hidden).to(dtype), torch.randn(3, hidden).to(dtype)
        weights, ids, order = torch.rand(3, top_k), torch.randint(-1, 2, (3, top_k)), torch.randperm(3 * top_k)
    terms = x.double() * (weights[:, :, None] if "weights" in given else 1)
    if "ids" in given:
        terms[ids < 0], x[ids < 0] = 0, NAN
    exact = terms.sum(1) * 0.3 + (shared if "shared" in given else 0)

    every = {"weights": weights, "ids": ids, "rows": order.argsort().int().view(3, top_k), "shared": shared}
    arguments = {name: shifted(every[name], padding, padding)[0] for name in given}
    x, _ = shifted(x.flatten(0, 1)[order] if "rows" in given else x, padding)
    expected = sk.sum_reduce(x, scale=0.3, backend="reference", **arguments)
    wb.assert_close(expected, exact, atol=1e-6)
    out, buffer = shifted(torch.full_like(expected, NAN), padding // 2)
    assert torch.equal(sk.sum_reduce(x, scale=0.3, out=out, backend=backend, **arguments), expected)
    out.fill_(7)
    assert (buffer == 7).all()


@gpu_backends
def test_more_tokens_than_a_grid_axis_and_offsets_past_32_bits(backend, device):
    x = torch.empty(70_000, 8, 4096, dtype=torch.float16, device=device).fill_(NAN)
    ids = torch.full((70_000, 8), -1, device=device)
    x[:, 6:], ids[:, 6:], x[-1, 7] = 1, 0, 4
    total = sk.sum_reduce(x, ids=ids, backend=backend)
    assert (total[:-1] == 2).all()
    assert (total[-1] == 5).all()


SLOTS = torch.zeros(2, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weights": torch.ones(2, 2)}, ValueError, r"weights has shape \[2, 2\] but the slots are \[2, 3\]"),
        ({"weights": SLOTS}, TypeError, "weights is torch.int32"),
        ({"ids": SLOTS[:1]}, ValueError, r"ids has shape \[1, 3\]"),
        ({"ids": SLOTS.to("meta")}, ValueError, "ids is on meta"),
        ({"rows": SLOTS}, ValueError, r"x has shape \[2, 3, 8\] but must have 2"),
        ({"x": torch.zeros(6, 8), "rows": SLOTS.float()}, TypeError, "rows is torch.float32"),
        ({"shared": torch.ones(2, 7)}, ValueError, r"shared has shape \[2, 7\]"),
        ({"shared": torch.ones(2, 8).half()}, TypeError, "shared is torch.float16"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sk.sum_reduce(**{"x": torch.zeros(2, 3, 8)} | change)


def test_out_overlaps_no_input():
    buffer, x = torch.ones(3, 8), torch.ones(2, 3, 8)
    for name, tensor in (("shared", buffer[1:]), ("weights", buffer[:2, :3])):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            sk.sum_reduce(x, out=buffer[:2], **{name: tensor})
    with pytest.raises(ValueError, match="out overlaps x"):
        sk.sum_reduce(buffer, rows=SLOTS, out=buffer[:2])

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import serving_kernels as sk
import workbench as wb
from tests.support import DEVICE, FLOATS, backends, gpu_backends, kernels, shifted


def apply(ids, device, backend, **steps):
    steps = {k: torch.tensor(v, device=device) if isinstance(v, list) else v for k, v in steps.items()}
    ids, post = torch.tensor(ids, device=device), sk.PostProcess(**steps)
    return sk.topk_postprocess(torch.full(ids.shape, 0.5, device=device), ids, post, backend=backend), post


@backends
def test_every_step_in_order(backend, device):
    steps = {"to_physical": [4, 0, 3, 1], "live_tokens": [2], "load": [10, 0, 0, 0, 0]}
    routing, post = apply(
        [[0, 2], [3, 0], [1, 2]], device, backend, physical_experts=5, shared_experts=2, shared_weight=0.25, **steps
    )
    assert routing.logical_ids.tolist() == [[0, 2], [3, 0], [1, 2]]
    assert routing.ids.tolist() == [[4, 3, 5, 6], [1, 4, 5, 6], [-1] * 4]
    assert routing.weights.tolist() == [[0.5, 0.5, 0.25, 0.25]] * 2 + [[0] * 4]
    assert post.load.tolist() == [10, 1, 0, 1, 2]


@backends
def test_ids_outside_the_map_are_never_used_as_indices(backend, device):
    routing, post = apply([[-1, 0, 3, -7]], device, backend, to_physical=[2, 0, 1], load=[0, 0, 0])
    assert routing.ids.tolist() == [[-1, 2, -1, -1]]
    assert post.load.tolist() == [0, 0, 1]


@backends
def test_rows_use_replicas_round_robin(backend, device):
    routing, _ = apply([[0, 1]] * 4, device, backend, to_physical=[[0, 2, 3], [1, -1, -1]], replica_counts=[3, 1])
    assert routing.ids.tolist() == [[0, 1], [2, 1], [3, 1], [0, 1]]


@backends
def test_shared_experts_per_rank(backend, device):
    routing, post = apply(
        [[3, 4], [-1, 7]], device, backend, physical_experts=8, shared_experts=1, ep_rank=1, ep_size=2, load=[0] * 8
    )
    assert routing.ids.tolist() == [[3, 5, 9], [-1, 8, 9]]
    assert post.load.nonzero().flatten().tolist() == [3, 4, 7]


@backends
@pytest.mark.parametrize(("scale", "shared_weight", "weights"), [(4, 1, [3, 1, 1]), (1, 0.25, [0.75, 0.25, 0.25])])
def test_the_scale_leaves_the_shared_weight_alone(backend, device, scale, shared_weight, weights):
    logits = torch.tensor([[0.1, 0.6, 0.05, 0.2]], device=device).logit()
    post = sk.PostProcess(shared_experts=1, shared_weight=shared_weight)
    routing = sk.topk_route(logits, 2, scoring="sigmoid", scale=scale, post=post, backend=backend)
    assert routing.ids.tolist() == [[1, 3, 4]]
    assert routing.weights.tolist()[0] == pytest.approx(weights)


@backends
@pytest.mark.parametrize("dtype", FLOATS)
def test_results_share_no_memory_with_inputs_or_each_other(backend, device, dtype):
    weights, ids = (torch.rand(3, 2, device=device).to(dtype), torch.ones(3, 2, dtype=torch.int32, device=device))
    routing = sk.topk_postprocess(weights, ids, sk.PostProcess(), backend=backend)
    assert torch.equal(routing.weights, weights.float())
    assert len({t.data_ptr() for t in (weights, ids, *routing)}) == 5


@kernels
@settings(max_examples=12)
@given(st.integers(1, 9), st.integers(1, 5), st.integers(-1, 10), st.integers(0, 3), st.booleans(), st.booleans())
def test_fused_equals_alone_equals_reference(backend, device, tokens, top_k, live, shared, replicated, per_rank):
    with torch.device(device):
        logits, table, counts = (torch.randn(tokens, 6), torch.randperm(12).view(6, 2), torch.randint(1, 3, (6,)))
        posts = [
            sk.PostProcess(
                12, table if replicated else table[:, 0].int(), counts if replicated else None, torch.tensor(live),
                shared, 0.3, *((2, 3) if per_rank else (None, None)), torch.zeros(12, dtype=torch.int32),
            )
            for _ in range(3)
        ]  # fmt: skip
    weights, ids, _ = sk.topk_route(logits, top_k, backend=backend)
    fused = sk.topk_route(logits, top_k, post=posts[0], backend=backend)
    alone = sk.topk_postprocess(shifted(weights, 3, 1)[0], shifted(ids, 1)[0], posts[1], backend=backend)
    expected = sk.topk_postprocess(weights, ids, posts[2], backend="reference")
    for routing, post in ((fused, posts[0]), (alone, posts[1])):
        assert all(map(torch.equal, routing, expected))
        assert torch.equal(post.load, posts[2].load)


@backends
@pytest.mark.parametrize("counters", [16, 3000])
def test_load_adds_up_over_many_blocks_of_skewed_routing(backend, device, counters):
    tokens = {"cuda": 40_000, "cpu": 9 if backend == "triton" else 700}[device]
    logits = torch.randn(tokens, 16, device=device) + torch.arange(16, device=device)
    post = sk.PostProcess(counters, load=torch.ones(counters, dtype=torch.int64, device=device))
    weights, ids, _ = sk.topk_route(logits, 3, post=post, backend=backend)
    sk.topk_postprocess(weights, ids, post, backend=backend)
    assert torch.equal(post.load, 1 + 2 * ids.flatten().bincount(minlength=counters))


@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_router_post_processes_in_its_one_launch(backend):
    with torch.device(DEVICE):
        logits, post = (
            torch.randn(4, 8),
            sk.PostProcess(8, torch.randperm(8), live_tokens=torch.tensor([2]), shared_experts=1),
        )
    assert wb.count_launches(sk.topk_route, logits, 2, post=post, backend=backend) == 1
    assert wb.count_launches(sk.topk_route, logits, 2, post=post, backend="reference") > 10


@gpu_backends
@pytest.mark.parametrize("fused", [True, False])
def test_a_graph_sees_later_changes_to_the_live_count_and_the_map(backend, device, fused):
    with torch.device(device):
        logits = torch.tensor([[0.0, 1, 3, 2]] + [[math.nan] * 4] * 3)
        post = sk.PostProcess(4, torch.arange(4), None, torch.tensor([4]), 1, load=torch.zeros(4, dtype=torch.int32))

    def route():
        routing = sk.topk_route(logits, 2, post=post if fused else None, backend=backend)
        return routing if fused else sk.topk_postprocess(routing.weights, routing.ids, post, backend=backend)

    route()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        routing = route()

    def replay(live):
        post.live_tokens.fill_(live)
        post.load.zero_()
        graph.replay()
        return routing.ids.tolist(), post.load.tolist()

    assert replay(1) == ([[2, 3, 4]] + [[-1] * 3] * 3, [0, 0, 1, 1])
    assert routing.weights[1:].count_nonzero() == 0
    assert replay(0) == ([[-1] * 3] * 4, [0] * 4)
    post.to_physical.copy_(post.to_physical.flip(0))
    assert replay(1)[0][0] == [1, 0, 4]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"to_physical": torch.zeros(4)}, "to_physical is torch.float32"),
        ({"to_physical": torch.arange(3)}, "to_physical has 3 entries but logits has 4"),
        ({"to_physical": torch.arange(4, device="meta")}, "to_physical is on meta"),
        ({"to_physical": torch.arange(8).view(4, 2)}, "replica_counts is needed"),
        ({"replica_counts": torch.arange(4)}, "replica_counts needs a to_physical"),
        ({"to_physical": torch.arange(4), "shared_experts": 1}, "physical_experts is needed"),
        ({"live_tokens": 3}, "live_tokens is int but must be a tensor"),
        ({"live_tokens": torch.arange(2)}, "live_tokens has 2 elements"),
        ({"physical_experts": 3}, "physical_experts is 3 but logits has 4"),
        ({"shared_experts": -1}, "shared_experts is -1"),
        ({"ep_size": 2}, "each needs the other"),
        ({"ep_size": 2, "ep_rank": 2}, "ep_rank is 2"),
        ({"ep_size": 3, "ep_rank": 0, "shared_experts": 1}, "ep_size is 3, which does not divide 4"),
        ({"load": torch.arange(3)}, "load has 3 entries"),
    ],
)
def test_bad_steps_are_named(steps, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.topk_route(torch.zeros(2, 4), 2, post=sk.PostProcess(**steps))


def test_weights_and_ids_must_agree():
    with pytest.raises(ValueError, match=r"ids has shape \[2, 3\] but weights has \[2, 2\]"):
        sk.topk_postprocess(torch.zeros(2, 2), torch.zeros(2, 3, dtype=torch.int32), sk.PostProcess())


@backends
def test_an_id_past_32_bits_does_not_wrap_into_an_expert(backend, device):
    routing, _ = apply([[2**32 + 1, 1]], device, backend)
    assert routing.ids.tolist() == routing.logical_ids.tolist() == [[-1, 1]]

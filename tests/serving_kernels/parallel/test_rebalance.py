import importlib.metadata
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import serving_kernels as sk
from scripts.measure_rebalance import DEPLOYMENTS, busiest, eplb, moved

# The example in DeepSeek's EPLB, for 16 slots, 4 groups, 2 nodes and 8 ranks, and the plan that it publishes.
EXAMPLE_LOAD = [
    [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
    [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
]
EXAMPLE_PLAN = [
    [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1],
    [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1],
]


def log_normal(layers, sigma=1.0):
    return torch.empty(layers, 256).log_normal_(0, sigma)


def test_the_spare_slots_go_to_the_busiest_experts():
    placement = sk.rebalance(torch.tensor([[30, 5, 10, 15]]), 6, 3)
    assert placement.replica_counts.tolist() == [[3, 1, 1, 1]]
    placement = sk.rebalance(load := torch.tensor([[8, 1, 7, 2, 6, 3]]), 6, 3)
    assert placement.rank_load(load).tolist() == [[9, 9, 9]]


def test_a_swap_mends_what_greedy_packing_misses():
    load = torch.tensor([[8, 7, 6, 5, 4, 0]])  # heaviest first gives 8 + 5 + 4 and 7 + 6 + 0
    assert sk.rebalance(load, 6, 2).rank_load(load).tolist() == [[15, 15]]


@pytest.mark.parametrize("unit", [1e308, 1e-320, 0])
def test_the_unit_of_load_does_not_matter(unit):
    placement = sk.rebalance(torch.full((1, 8), unit, dtype=torch.float64), 16, 4, groups=4, nodes=2)
    assert placement.replica_counts.tolist() == [[2] * 8]


def test_a_plan_with_more_replicas_than_ranks_can_be_replaced_in_place():
    theirs = sk.Placement.from_logical(torch.tensor([[0, 0, 0, 0, 0, 0, 1, 2, 3, 4]]), 2)
    ours = sk.rebalance(torch.ones(1, 5), 10, 2, previous=theirs)
    with pytest.raises(ValueError, match="other has room for 6 replicas of an expert, but this placement only for 4"):
        ours.copy_(theirs)
    assert theirs.copy_(ours).to_physical[0, 0].tolist() == [0, 5, -1, -1, -1, -1]


def test_the_published_example_is_no_worse():
    load, theirs = torch.tensor(EXAMPLE_LOAD), sk.Placement.from_logical(torch.tensor(EXAMPLE_PLAN), 8)
    assert (busiest(sk.rebalance(load, 16, 8, groups=4, nodes=2), load) <= busiest(theirs, load)).all()


@pytest.mark.parametrize(("slots", "ranks", "nodes"), DEPLOYMENTS[:3])
def test_every_layer_is_as_even_as_eplb_s(slots, ranks, nodes):
    try:
        peer = eplb()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("compares with the planner in SGLang, which is not installed")
    load = log_normal(8)
    ours, theirs = (busiest(plan(load, slots, ranks, groups=8, nodes=nodes), load) for plan in (sk.rebalance, peer))
    assert (ours <= 1.005 * theirs).all()


@pytest.mark.parametrize(("slots", "ranks", "nodes"), DEPLOYMENTS[:3])
def test_a_drift_moves_few_slots_and_no_drift_moves_none(slots, ranks, nodes):
    def plan(load, previous=None):
        return sk.rebalance(load, slots, ranks, groups=8, nodes=nodes, previous=previous)

    old = plan(load := log_normal(20))
    assert nodes > 1 or busiest(old, load).max() < 1.001
    assert torch.equal(plan(load, old).to_logical, old.to_logical)
    later = load * log_normal(20, 0.1)
    new = plan(later, old)
    assert 0 < moved(old, new).mean() < 0.1
    assert (busiest(new, later) <= 1.02 * busiest(plan(later), later)).all()


@settings(max_examples=300)
@given(st.data())
def test_every_plan_keeps_the_rules(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    nodes, groups = pick(1, 2, 3), pick(1, 2, 3, 6)
    ranks, experts = nodes * pick(1, 2, 3, 5), groups * pick(1, 2, 5)
    per_rank = math.ceil(experts / ranks) + pick(0, 1, 2, 4)
    weights = st.sampled_from([0, 1, 2, 3, 10, 1000, 2**60])
    load = torch.tensor([data.draw(st.lists(weights, min_size=experts, max_size=experts))])
    previous = None
    if pick(False, True):  # any planner's: it may repeat an expert on a rank, and ignore the groups
        spare = data.draw(st.lists(st.integers(0, experts - 1), min_size=(n := ranks * per_rank - experts), max_size=n))
        previous = sk.Placement.from_logical(
            torch.tensor([data.draw(st.permutations([*range(experts), *spare]))]), ranks
        )

    sizes, options = (ranks * per_rank, ranks), {"groups": groups, "nodes": nodes}
    placement, fresh = sk.rebalance(load, *sizes, **options, previous=previous), sk.rebalance(load, *sizes, **options)
    held = placement.to_logical[0].tolist()
    for expert, (slots, count) in enumerate(zip(placement.to_physical[0], placement.replica_counts[0], strict=True)):
        holders = [slot for slot, each in enumerate(held) if each == expert]
        assert (slots.tolist(), count) == (holders + [-1] * (len(slots) - len(holders)), len(holders))
    assert set(held) == set(range(experts))
    assert placement.to_physical.shape == fresh.to_physical.shape
    assert placement.rank_load(load).max() <= 1.020001 * fresh.rank_load(load).max()

    if previous is not None:
        assert torch.equal(
            previous.copy_(placement).to_physical[..., : fresh.to_physical.shape[2]], placement.to_physical
        )
        assert torch.equal((previous.to_physical >= 0).sum(2), previous.replica_counts)

    is_grouped = groups % nodes == 0
    for rank in placement.to_logical.view(ranks, -1):
        assert len(rank.unique()) == min(per_rank, experts // nodes if is_grouped else experts)
    if is_grouped:
        for node in placement.to_logical.view(nodes, -1):
            assert len((node // (experts // groups)).unique()) == groups // nodes


def test_the_router_spreads_tokens_over_replicas_and_follows_a_new_placement():
    placement = sk.Placement.from_logical(torch.tensor([[0, 1, 2, 0]]), 2)
    counters, logits = torch.zeros(1, 4, dtype=torch.int32), torch.eye(3)[[0, 0, 0, 2]]
    post = placement.post_process(0, load=counters[0])
    assert sk.topk_route(logits, 1, post=post).ids[:, 0].tolist() == [0, 3, 0, 2]
    assert placement.logical_load(counters).tolist() == [[3, 0, 1]]
    assert placement.rank_load(torch.tensor([[3, 0, 1]])).tolist() == [[1.5, 2.5]]
    placement.copy_(sk.Placement.from_logical(torch.tensor([[2, 0, 1, 2]]), 2))
    assert sk.topk_route(logits, 1, post=post).ids[:, 0].tolist() == [1, 1, 1, 3]


ONES = torch.ones(2, 6)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: sk.rebalance(ONES[0], 6, 2), "load has shape .6. but must have 2 dimensions"),
        (lambda: sk.rebalance(ONES[:0], 6, 2), "must not be empty"),
        (lambda: sk.rebalance(ONES * math.nan, 6, 2), r"load\[0, 0\] is nan"),
        (lambda: sk.rebalance(ONES - 2 * torch.eye(6)[3], 6, 2), r"load\[0, 3\] is -1"),
        (lambda: sk.rebalance(ONES, 4, 2), "physical_experts is 4 but load has 6 experts"),
        (lambda: sk.rebalance(ONES, 7, 2), "2 ranks, which does not divide 7"),
        (lambda: sk.rebalance(ONES, 6, 2, groups=4), "groups is 4, which does not divide 6 experts"),
        (lambda: sk.rebalance(ONES, 6, 2, nodes=3), "nodes is 3, which does not divide 2 ranks"),
        (lambda: sk.rebalance(ONES, 6, 2, previous=sk.rebalance(ONES, 6, 3)), "previous has 3 ranks but must have 2"),
        (lambda: sk.rebalance(ONES, 6, 2, previous=ONES), "see Placement.from_logical"),
        (lambda: sk.rebalance(ONES, 8, 2).logical_load(ONES), r"counters has shape \[2, 6\] but the placement needs"),
        (
            lambda: sk.rebalance(ONES, 8, 2).copy_(sk.rebalance(ONES, 6, 2)),
            "other has 6 physical experts but must have 8",
        ),
        (lambda: sk.Placement.from_logical(torch.tensor([[0, 2, 2]]), 1), "no slot for expert 1 of layer 0"),
        (lambda: sk.rebalance(ONES, 6, 2).post_process(0, shared_experts=1), "no slots for shared_experts"),
        (lambda: sk.Placement.from_logical(torch.tensor([[0, -1]]), 1), "ids from -1 to 0"),
    ],
)
def test_bad_arguments_are_named(call, said):
    with pytest.raises((TypeError, ValueError), match=said):
        call()

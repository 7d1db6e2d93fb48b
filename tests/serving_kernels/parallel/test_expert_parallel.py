"""Each function whose first parameter is `rank` runs in real processes, on the CPU."""

import datetime
import itertools
import math
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import serving_kernels as sk
from serving_kernels.parallel import CapacityError, ExpertParallel
from tests.serving_kernels.parallel.ranks import on_ranks
from tests.support import python
from workbench.builtin_ops._experts import random_experts

EXPERTS, HIDDEN, TOP_K = 8, 136, 3


def share_of(whole, held):
    return sk.Experts(**{k: v[held] if isinstance(v, torch.Tensor) else v for k, v in vars(whole).items()})


def layer(parallel, local, hidden, weights, ids, **options):
    tokens = parallel.dispatch(hidden, weights, ids)
    return parallel.combine(sk.fused_experts(tokens.hidden, local, tokens.weights, tokens.ids), tokens, **options)


def assert_near(got, expected, share):
    assert got.shape == expected.shape
    assert ((got - expected).float().norm(dim=1) <= share * expected.float().norm(dim=1)).all()


def matches_one_process(rank, batches):
    ranks = len(batches)
    slots = EXPERTS + ranks
    for format, capacity, fp8 in itertools.product(["16-bit", "fp8"], [None, max(batches)], [False, True]):
        torch.manual_seed(0)
        whole = random_experts(EXPERTS, HIDDEN, 24, format, torch.float16, "gpt_oss")
        placement = sk.rebalance(torch.arange(EXPERTS)[None], slots, ranks)
        parallel = ExpertParallel(slots, HIDDEN, TOP_K, dtype=torch.float16, capacity=capacity, fp8=fp8)
        local = share_of(whole, placement.to_logical[0, parallel.local_slots])
        counters = torch.zeros(1, slots, dtype=torch.int32)
        post = placement.post_process(0, load=counters[0])

        torch.manual_seed(1 + rank)
        hidden, shared = torch.randn(2, batches[rank], HIDDEN).half()
        logits = torch.randn(batches[rank], EXPERTS) - torch.arange(EXPERTS) / 2
        routing = sk.topk_route(logits, TOP_K)[:2]
        # The dispatch quantises as the experts' first product does, so torch's own cast gives what they must get.
        arriving = hidden
        if fp8:
            scales = [block.abs().amax(1, keepdim=True).float() * (1 / 448) for block in hidden.split(128, 1)]
            pairs = zip(hidden.split(128, 1), scales, strict=True)
            arriving = torch.cat([(b * (1 / s)).to(torch.float8_e4m3fn).float() * s for b, s in pairs], 1).half()
        expected = sk.fused_experts(arriving, whole, *routing, shared=shared)

        def run(parallel=parallel, local=local, hidden=hidden, logits=logits, post=post, shared=shared):
            return layer(parallel, local, hidden, *sk.topk_route(logits, TOP_K, post=post)[:2], shared=shared)

        assert_near(run(), expected, 2e-3)
        dist.all_reduce(counters)
        assert counters.sum() == sum(batches) * TOP_K
        new = sk.rebalance(placement.logical_load(counters), slots, ranks, previous=placement)
        changed = int((new.to_logical != placement.to_logical).sum())
        assert parallel.move_experts(local, placement.to_logical[0], new.to_logical[0]) == changed > 0
        placement.copy_(new)
        assert_near(run(), expected, 2e-3)
        parallel.check_capacity()


@pytest.mark.parametrize("batches", [(9, 4), (0, 17, 1, 6)], ids=str)
def test_ranks_give_one_process_s_result_before_and_after_a_rebalance(batches):
    on_ranks(len(batches), matches_one_process, batches)


def matches_transformers(rank):
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2}
    block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, norm_topk_prob=False, experts_implementation="eager"))
    for parameter in block.half().parameters():
        parameter.detach().normal_(std=0.1)
    hidden = torch.randn(2, 7, 64).half()[rank]
    expected = block(hidden[None])[0]

    # The module's own parameters are moved, though they require gradients.
    old, new = torch.tensor([[0, 1, 2, 3, 4, 5], [5, 1, 3, 2, 0, 4]])
    parallel = ExpertParallel(6, 64, 2, dtype=torch.float16, backend="triton")
    mine = {name: torch.nn.Parameter(t[parallel.local_slots].clone()) for name, t in block.experts.named_parameters()}
    parallel.move_experts(mine, old, new)
    post = sk.Placement.from_logical(new[None], 2).post_process(0)
    weights, ids, _ = sk.topk_route(block.gate(hidden)[0], 2, renormalize=False, post=post)
    assert_near(
        layer(parallel, sk.Experts(mine["gate_up_proj"], mine["down_proj"]), hidden, weights, ids), expected, 5e-3
    )


def test_two_ranks_give_the_result_of_a_transformers_block():
    on_ranks(2, matches_transformers)


def all_to_the_first_rank(rank):
    hidden = torch.tensor([[[1.0]], [[2.0], [3], [4], [5], [6]]][rank])
    routing = torch.full((len(hidden), 2), 0.5), torch.tensor([[0, 1]] * len(hidden))

    def run(parallel):
        tokens = parallel.dispatch(hidden, *routing)
        arrived = tokens.hidden[(tokens.ids >= 0).any(1), 0].tolist()
        outputs = tokens.hidden[:, None] * torch.tensor([2.0, 4.0])[tokens.ids, None]
        return arrived, parallel.combine(outputs, tokens)[:, 0].tolist()

    for backend in ("reference", "triton"):
        for capacity in (None, 5):
            parallel = ExpertParallel(4, 1, 2, dtype=torch.float32, capacity=capacity, backend=backend)
            assert run(parallel) == [([1, 2, 3, 4, 5, 6], [3]), ([], [6, 9, 12, 15, 18])][rank]
            parallel.check_capacity()

        parallel = ExpertParallel(4, 1, 2, dtype=torch.float32, capacity=3, backend=backend)
        arrived, results = run(parallel)
        assert arrived == [[1, 2, 3, 4], []][rank]
        assert results == pytest.approx([[3], [6, 9, 12, math.nan, math.nan]][rank], nan_ok=True)
        parallel.dispatch(hidden[:1], *(each[:1] for each in routing))  # a call that fits does not erase the report
        with pytest.raises(CapacityError, match="rank 1 had 5 tokens for rank 0 but capacity is 3"):
            parallel.check_capacity()
        parallel.check_capacity()


def test_a_rank_receives_more_than_it_has_and_an_overflow_is_reported_everywhere():
    on_ranks(2, all_to_the_first_rank)


def sends_nothing(rank):
    for capacity, fp8, tokens in itertools.product([None, 2], [False, True], [0, 2]):
        parallel = ExpertParallel(2, 8, 2, capacity=capacity, fp8=fp8)
        hidden, ids = torch.ones(tokens, 8).bfloat16(), torch.tensor([[-1, 2**32]]).expand(tokens, 2)
        got = parallel.dispatch(hidden, torch.full((tokens, 2), math.nan), ids)
        assert got.ids.tolist() == [[-1, -1]] * 2 * (capacity or 0)
        assert parallel.combine(torch.full_like(got.hidden, math.nan), got).tolist() == [[0] * 8] * tokens


def test_no_rank_has_anything_to_send():
    on_ranks(2, sends_nothing)


def never_reads_values(rank):
    """The kernels are left out, since the interpreter reads their tensors. Nothing between them may."""
    from serving_kernels.runtime import compile_only

    parallel = ExpertParallel(2, 8, 1, capacity=4, fp8=True)
    reads = dict.fromkeys(("tolist", "item", "__int__", "__bool__", "__index__", "nonzero"), None)
    with compile_only("sm_90") as compiled, mock.patch.multiple(torch.Tensor, **reads):
        tokens = parallel.dispatch(torch.ones(3, 8).bfloat16(), torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.int32))
        parallel.combine(tokens.hidden, tokens)
    assert len(compiled) == 4


def test_with_a_capacity_the_host_reads_no_value():
    on_ranks(1, never_reads_values)


def moves_scales_too(rank):
    old, new = torch.tensor([[0, 1, 2, 0], [2, 0, 1, 2]])
    parallel = ExpertParallel(4, 1, 1)
    held = old[parallel.local_slots]
    with torch.inference_mode():
        scales = torch.tensor([1.0, 10, 100])[held]
    values = torch.tensor([1.0, 2, 3])[held, None, None].repeat(1, 2, 3).to(torch.float8_e4m3fn).mT
    addresses = values.data_ptr(), scales.data_ptr()
    tensors = [("values", values), ("scales", scales)]
    assert parallel.move_experts(dict(tensors[:: 1 - 2 * rank]), old, new) == 4
    assert (values.float() * scales[:, None, None]).flatten(1).tolist() == [
        [v] * 6 for v in [(300, 1), (20, 300)][rank]
    ]
    assert (values.data_ptr(), scales.data_ptr()) == addresses
    assert parallel.move_experts(dict(tensors), new, new) == 0


def test_a_move_takes_the_scales_along_and_keeps_every_address():
    on_ranks(2, moves_scales_too)


def moves_at_random(rank):
    pair = dist.new_group([1, 3])
    for group in [None, pair] if rank % 2 else [None]:
        torch.manual_seed(0)
        parallel, old = ExpertParallel(12, 1, 1, group=group), torch.arange(12) % 7
        held = {"expert": old[parallel.local_slots].clone()}
        for _ in range(10):
            new = torch.cat([torch.arange(7), torch.randint(7, (5,))])[torch.randperm(12)]
            parallel.move_experts(held, old, new)
            assert torch.equal(held["expert"], new[parallel.local_slots])
            old = new
    if not rank % 2:
        with pytest.raises(ValueError, match="not a member"):
            ExpertParallel(12, 1, 1, group=pair)


def test_any_placement_can_follow_any_other_in_a_subgroup_too():
    on_ranks(4, moves_at_random)


def disagrees(rank):
    usual = {"physical_experts": 4, "hidden_size": 8, "top_k": 2}
    for change, said in [
        ({"hidden_size": 16}, "hidden_size is 8 on rank 0 but 16 on rank 1"),
        ({"capacity": 4}, "capacity is None on rank 0 but 4 on rank 1"),
        ({"device": "gpu"}, "device is 'gpu', which cannot be used"),
        ({"device": "meta"}, "device is cpu on rank 0 but meta on rank 1"),
        ({"fp8": True}, "fp8 is False on rank 0 but True on rank 1"),
        ({"dtype": torch.float16}, "dtype is torch.bfloat16 on rank 0 but torch.float16 on rank 1"),
        ({"physical_experts": 3}, ["on rank 1, ", "^"][rank] + "there are 2 ranks, which does not divide 3"),
    ]:
        with pytest.raises(ValueError, match=said):
            ExpertParallel(**usual | (change if rank else {}))

    parallel, weights = ExpertParallel(**usual), torch.tensor([[1.0], [2]])
    usual = {"experts": {"w": weights}, "old": torch.arange(4), "new": torch.arange(4).flip(0)}
    for change, said in [
        ({"new": torch.tensor([3, 2, 0, 1])}, r"new\[2\] is 1 on rank 0 but 0 on rank 1"),
        ({"experts": {"w": weights, "bias": weights}}, "the tensor bias is missing on rank 0 but torch.float32"),
        ({"experts": {"w": weights.half()}}, r"the tensor w is torch.float32 \[2, 1\] on rank 0 but torch.float16"),
        ({"experts": {"w": torch.ones(4, 1)}}, "needs a row for each of a rank's 2 slots"),
        ({"experts": {"w": torch.ones(1).expand(2, 1)}}, "it is expanded"),
        ({"experts": {"w": weights.to("meta")}}, "w is on meta but the ExpertParallel is on cpu"),
        ({"new": torch.arange(1, 5)}, "new has expert 4, which no slot holds in old"),
        ({"old": torch.arange(4)[None]}, "must have 1 dimensions"),
    ]:
        with pytest.raises(ValueError, match=said):
            parallel.move_experts(**usual | (change if rank else {}))
        assert weights.tolist() == [[1], [2]]


def test_arguments_that_disagree_raise_on_every_rank_and_change_nothing():
    on_ranks(2, disagrees)


def loses_a_rank(rank, how, finished):
    group = dist.new_group()
    parallel, held = ExpertParallel(2, 8, 1, group=group, capacity=2), {"w": torch.tensor([rank])}
    arguments = torch.ones(2, 8).bfloat16(), torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int32)
    dist.barrier()
    if rank == 1:
        if how == "dies":
            os._exit(0)
        with pytest.raises(ValueError, match="hidden has 4 columns but hidden_size is 8"):
            parallel.dispatch(arguments[0][:, :4], *arguments[1:])
        while not finished.exists():  # it stays connected, so only the timeout can end the other's wait
            time.sleep(0.05)
        return
    group.set_timeout(datetime.timedelta(seconds=1))
    with pytest.raises(RuntimeError, match="Timed out" if how == "stops" else "(?i)closed|reset|pipe"):
        parallel.dispatch(*arguments)
    with pytest.raises(RuntimeError):
        parallel.move_experts(held, torch.tensor([0, 1]), torch.tensor([1, 0]))
    assert held["w"].tolist() == [0]
    finished.touch()


@pytest.mark.parametrize("how", ["dies", "stops"])
def test_a_rank_that_dies_or_stops_gives_the_others_an_error(how, tmp_path):
    on_ranks(2, loses_a_rank, how, tmp_path / "finished")
    assert (tmp_path / "finished").exists()


def test_without_a_process_group_the_error_says_what_to_call():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ExpertParallel(4, 8, 2)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.no_gpu), pytest.param(1, marks=pytest.mark.gpu)])
def test_the_torchrun_command(ranks):
    """On a GPU it runs NCCL, and replays one captured graph before and after the experts move."""
    sizes = ["--tokens", 16, "--hidden", 256, "--intermediate", 32, "--experts", 16, "--top-k", 4]
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    said = python(*launch, "-m", "serving_kernels.parallel", *sizes).stdout
    assert said.count(": right, ") == 4
    assert said.count("us, in a graph") == (2 if torch.cuda.is_available() else 0)

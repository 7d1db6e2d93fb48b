"""The tuned table gives a token a sub-warp or a whole warp, by batch size, so the two must agree bit for bit."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import serving_kernels as sk
from serving_kernels.moe.postprocess import checked_post
from serving_kernels.moe.route import Rule, cuda_impl
from tests.support import DEVICE, FLOATS, shifted
from workbench.builtin_ops import post_process
from workbench.model_shapes import router_named

pytestmark = pytest.mark.gpu if DEVICE == "cuda" else pytest.mark.emulated

INF, NAN = math.inf, math.nan


def awkward_logits(experts):
    """Special rows lie next to ordinary ones, since four tokens share a warp. The last warp has only one token."""
    logits = 2 * torch.randn(41, experts)
    logits[1], logits[6], logits[11] = NAN, -INF, INF
    logits[12:16].round_()
    logits[17], logits[18, ::2] = 0, -0.0
    logits[18, 1::2] = 0
    logits[21, 3:], logits[22, :-2], logits[23, ::5] = -INF, NAN, INF
    logits[25] = torch.arange(experts) / 64  # all the winners in one lane, or nearly
    logits[26] = logits[25].flip(0)
    logits[29] *= 1e-41  # keys that differ by less than the smallest normal number
    logits[30] = 3e38 * torch.randn(experts).sign()  # and by more than the largest
    logits[33] = -logits[33].abs()
    logits[33, 5:8], logits[33, 20:] = 0.0, -0.0
    return logits.to(DEVICE)


def assert_agree(logits, bias, rule, post="none", **config):
    assert cuda_impl.supports_subwarp(logits.shape[1], rule, bias is not None)
    results = []
    for lanes in (8, 32):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            steps = checked_post(post_process(post, *logits.shape), logits.shape[1])
        results.append([*cuda_impl.topk_route(logits, bias, rule, steps, LANES=lanes, **config), steps.load])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@st.composite
def routers(draw):
    experts = draw(st.sampled_from([32, 64, 96, 160, 256, 288, 512]))
    groups = draw(st.sampled_from([1, 8])) if experts <= 256 else 1
    top_groups, biased = draw(st.integers(1, groups)), draw(st.booleans())
    top_k = draw(st.integers(1, min(8, top_groups * experts // groups)))
    scoring = draw(st.sampled_from(["sigmoid", "sqrtsoftplus", *["softmax"] * (groups == 1 and not biased)]))
    renormalize = scoring == "softmax" or draw(st.booleans())
    return (
        experts,
        biased,
        Rule(top_k, scoring, groups, top_groups, renormalize, 2.5, draw(st.sampled_from([0.0, 5.0]))),
    )


@given(routers(), st.sampled_from(FLOATS), st.sampled_from(FLOATS), st.integers(0, 2), st.integers(0, 2**31))
def test_any_rule(router, dtype, bias_dtype, padding, seed):
    experts, biased, rule = router
    torch.manual_seed(seed)
    logits, _ = shifted(awkward_logits(experts).to(dtype), padding, offset=padding)
    bias, _ = shifted((4 * torch.randn(experts, device=DEVICE)).round().to(bias_dtype) / 4, offset=padding)
    assert_agree(logits, bias if biased else None, rule)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", ["qwen3", "kimi-k2", "deepseek-v3", "gpt-oss-120b"])
def test_presets(model, dtype):
    experts, biased, rule = router_named(model)
    bias = 0.1 * torch.randn(experts, device=DEVICE) if biased else None
    assert_agree(awkward_logits(experts).to(dtype), bias, rule)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_with_a_soft_cap(dtype):
    assert_agree(awkward_logits(32).to(dtype), None, Rule(3, softcap=5.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_id_in_a_key_never_outweighs_a_logits_last_bit(dtype):
    """Every 16-bit value, in rows of neighbours, the larger sometimes with the lower id and sometimes the higher."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 512)
    logits = values.gather(1, torch.rand(values.shape).argsort()).to(DEVICE)
    got = cuda_impl.topk_route(logits, None, Rule(8), sk.PostProcess(), LANES=8)
    torch.testing.assert_close(got, sk.topk_route(logits, top_k=8, backend="reference"))


@pytest.mark.parametrize("value", [-INF, NAN, INF])
@pytest.mark.parametrize("finite", [0, 3, 40])
def test_a_bias_that_is_mostly_not_finite(value, finite):
    bias = torch.full((256,), value, device=DEVICE)
    bias[torch.randperm(256)[:finite]] = torch.randn(finite, device=DEVICE)
    assert_agree(awkward_logits(256), bias, router_named("deepseek-v3").rule)


@pytest.mark.parametrize("histogram", [True, False])
def test_post_processing_counts_no_token_twice(histogram):
    logits = torch.randn(1401 if DEVICE == "cuda" else 45, 64, device=DEVICE)  # a block loops several times
    assert_agree(logits, None, Rule(6), "all", WARPS=2, BLOCKS=1, TALLY=histogram)


@pytest.mark.parametrize("experts", [33, 300])
def test_each_block_clears_a_histogram_with_more_bins_than_threads(experts):
    logits, load = torch.randn(40, experts, device=DEVICE), torch.zeros(experts, dtype=torch.int32, device=DEVICE)
    got = cuda_impl.topk_route(logits, None, Rule(32), sk.PostProcess(load=load), WARPS=1)
    assert torch.equal(load, got.ids.flatten().bincount(minlength=experts).int())


@pytest.mark.parametrize(("lanes", "warps", "blocks"), [(32, 1, 32), (32, 16, 2), (8, 2, 2), (8, 8, 1)])
@pytest.mark.parametrize("per_sm", [8, 9, 17, 35])
def test_every_token_is_routed_by_exactly_one_block(monkeypatch, per_sm, lanes, warps, blocks):
    sms = cuda_impl.multiprocessors(torch.device("cuda", 0)) if DEVICE == "cuda" else 5
    monkeypatch.setattr(cuda_impl, "multiprocessors", lambda device: sms)
    tokens = per_sm * sms + 1
    logits = torch.rand(tokens, 32, device=DEVICE).argsort().float()
    load = torch.zeros(32, dtype=torch.int32, device=DEVICE)
    got = cuda_impl.topk_route(
        logits, None, Rule(2), sk.PostProcess(load=load), LANES=lanes, WARPS=warps, BLOCKS=blocks
    )
    expected = logits.topk(2).indices
    assert torch.equal(got.ids, expected.int())
    assert torch.equal(load, expected.flatten().bincount(minlength=32).int())


@pytest.mark.parametrize(("tokens", "blocks"), [(1, 1), (777, 49), (1057, 132), (3000, 264), (16384, 528)])
def test_a_large_batch_gives_every_sm_the_same_number_of_blocks(tokens, blocks):
    assert cuda_impl._grid(tokens, per_block=16, max_per_sm=4, sms=132) == blocks


@pytest.mark.parametrize(
    ("experts", "rule"), [(64, Rule(9)), (72, Rule(2)), (544, Rule(2)), (64, Rule(2, renormalize=False))]
)
def test_other_rules_get_a_whole_warp(experts, rule):
    logits = torch.randn(5, experts, device=DEVICE)
    got = cuda_impl.topk_route(logits, None, rule, sk.PostProcess(), LANES=8)
    torch.testing.assert_close(got, sk.topk_route(logits, backend="reference", **rule._asdict()))

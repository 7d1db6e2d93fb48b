"""Ops whose result is a draw: honest samplers pass, and planted ones are caught for the right reason."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from transformers import TopKLogitsWarper, TopPLogitsWarper

import workbench as wb
from workbench.checking import _frequencies

K = 5


def top_k_probabilities(logits, k=K, **_):
    return logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf).softmax(1)


def multinomial(probabilities):
    return torch.multinomial(probabilities, 1)[:, 0]


def top_k_op(**options):
    options = {"inputs": lambda: {"logits": torch.randn(16, 24)}, "distribution": top_k_probabilities} | options
    return wb.op(name="top_k", **options)(lambda logits, **_: multinomial(top_k_probabilities(logits)))


def check(op, sampler):
    return wb.check(op.impl(sampler, name="mine"), isolate=False)


def inverse_cdf(probabilities, uniform):
    """A number that is past the total gives the last outcome that can be drawn."""
    ends = probabilities.cumsum(1)
    return (ends < uniform.minimum(ends[:, -1:])).sum(1)


def uniform(logits, rows=None):
    return torch.rand(rows or len(logits), 1, device=logits.device).repeat(len(logits) // (rows or len(logits)), 1)


def gumbel_max(logits, noise):
    return (top_k_probabilities(logits) / noise.exponential_()).argmax(1)


def in_sorted_order(logits, numbers):
    probabilities, ids = top_k_probabilities(logits).sort(descending=True)
    return ids.gather(1, inverse_cdf(probabilities, numbers)[:, None])[:, 0]


HONEST = {
    "torch.multinomial": lambda logits: multinomial(top_k_probabilities(logits)),
    "transformers": lambda logits: multinomial(TopKLogitsWarper(K)(None, logits).softmax(1)),
    "torch.distributions": lambda logits: torch.distributions.Categorical(top_k_probabilities(logits)).sample(),
    "Gumbel": lambda logits: gumbel_max(logits, torch.empty_like(logits)),
    "sorted": lambda logits: in_sorted_order(logits, uniform(logits)),
}
PLANTED = {
    "keeps k + 1": (lambda logits: multinomial(top_k_probabilities(logits, K + 1)), "should be one of the 5 outcomes"),
    "keeps k - 1": (lambda logits: multinomial(top_k_probabilities(logits, K - 1)), r"was \d+ in 0 of|favour"),
    "does not renormalise": (
        lambda logits: inverse_cdf(logits.softmax(1) * (top_k_probabilities(logits) > 0), uniform(logits)),
        r"was \d+ in \d+ of \d+ draws, but should be in about",
    ),
    "is too cold": (lambda logits: multinomial(top_k_probabilities(logits * 2)), "but should be in about|favour"),
    "is greedy": (lambda logits: logits.argmax(1), "but should be in about"),
    "shares one number": (lambda logits: inverse_cdf(top_k_probabilities(logits), uniform(logits, 1)), "share their"),
    "shares one, sorted": (lambda logits: in_sorted_order(logits, uniform(logits, 1)), "share their"),
    "repeats every 4 rows": (lambda logits: in_sorted_order(logits, uniform(logits, 4)), "4 apart.*share their"),
    "shares its noise": (lambda logits: gumbel_max(logits, torch.empty_like(logits[0])), "share their"),
    "is out of range": (lambda logits: logits.argmax(1) + 24, "16 of 16 draws are impossible"),
}


@pytest.mark.parametrize("sampler", HONEST.values(), ids=HONEST)
def test_an_honest_sampler_passes(sampler):
    before = torch.get_rng_state()
    report = check(top_k_op(), sampler)
    assert report.outcomes[0].draws >= 2048
    assert "false alarms: 1e-06" in str(report)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("sampler", "said"), PLANTED.values(), ids=PLANTED)
def test_a_planted_sampler_is_caught(sampler, said):
    with pytest.raises(wb.Mismatch, match=said):
        check(top_k_op(), sampler)


def test_the_verdict_repeats():
    problems = set()
    for seed in range(2):
        torch.manual_seed(seed)
        with pytest.raises(wb.Mismatch) as caught:
            check(top_k_op(), PLANTED["does not renormalise"][0])
        problems.add(caught.value.problem)
    assert len(problems) == 1


def test_top_p_before_renormalising_is_caught_in_an_adopted_sampler():
    def warped(logits, *warpers):
        for warper in warpers:
            logits = warper(None, logits)
        return logits.softmax(1)

    def adopted(*warpers):
        right = TopKLogitsWarper(K), TopPLogitsWarper(0.6)
        return wb.adopt(
            lambda logits: torch.multinomial(warped(logits, *warpers), 1),
            lambda logits: torch.multinomial(warped(logits, *right), 1),
            torch.randn(8, 24),
            distribution=lambda logits: warped(logits, *right),
        )

    assert wb.check(adopted(TopKLogitsWarper(K), TopPLogitsWarper(0.6)), isolate=False)
    with pytest.raises(wb.Mismatch, match="draws are impossible"):
        wb.check(adopted(TopPLogitsWarper(0.6), TopKLogitsWarper(K)), isolate=False)


@triton.jit
def _roll_dice(out, seed, ROWS: tl.constexpr, STEP: tl.constexpr):
    rows = tl.arange(0, ROWS)
    tl.store(out + rows, (tl.rand(seed, rows * STEP) * 6).to(tl.int64))


def test_a_triton_kernel_gets_new_seeds():
    def dice(step, **options):
        @wb.op(inputs=lambda: {"like": torch.zeros(2048), "seed": 1}, distribution=fair, **options)
        def roll(like, seed):
            return torch.randint(6, like.shape, device=like.device)

        def launch(like, seed):
            _roll_dice[(1,)](out := torch.empty_like(like, dtype=torch.int64), seeds.append(seed) or seed, 2048, step)
            return out

        return check(roll, launch)

    def fair(like, seed):
        return like.new_full((2048, 6), 1 / 6)

    seeds, reseed = [], lambda **_: {"seed": int(torch.randint(2, 2**31, ()))}
    assert dice(1, reseed=reseed)
    assert seeds[0] == 1 < max(seeds)
    with pytest.raises(wb.Mismatch, match="share their random numbers"):
        dice(0, reseed=reseed)


def test_a_row_with_nothing_to_draw_must_give_minus_one():
    def nothing_in_row_3(logits):
        return top_k_probabilities(logits).index_fill(0, torch.tensor(3, device=logits.device), 0)

    op = top_k_op(distribution=nothing_in_row_3)
    assert check(op, lambda logits: op(logits).where(nothing_in_row_3(logits).any(1), -1))
    with pytest.raises(wb.Mismatch, match=r"result\[3\] is \d+ but should be -1"):
        check(op, op.reference)


def test_false_alarms_are_as_rare_as_stated(monkeypatch):
    """At a rate that is high enough to be measured."""
    monkeypatch.setattr(_frequencies, "FALSE_ALARM_RATE", 0.2)
    generator, alarms = np.random.default_rng(1), 0
    for _ in range(100):
        probabilities = torch.from_numpy(generator.dirichlet(np.full(12, 0.5), 6))
        alarms += bool(_frequencies.implausibility("x", torch.multinomial(probabilities, 40, True), probabilities))
    assert 0 < alarms <= 20


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"distribution": 3}, "distribution is int but must be a function"),
        ({"distribution": None, "reseed": dict}, "needs a distribution"),
        ({"distribution": lambda logits: None}, "returned NoneType but must return a tensor"),
        ({"distribution": lambda logits: logits}, "must return probabilities"),
        ({"distribution": lambda logits: logits.softmax(1)[0]}, r"has shape \[24\] but needs a row .* each of the 16"),
        ({"reseed": lambda logits: {"sead": 1}}, "the keys sead but must return a dict of some of: logits"),
    ],
)
def test_a_bad_declaration_is_explained(options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        check(top_k_op(**options), HONEST["torch.multinomial"])


def test_a_reference_that_returns_probabilities_is_explained():
    op = wb.op(inputs=top_k_op().inputs, distribution=top_k_probabilities)(top_k_probabilities)
    with pytest.raises(ValueError, match=r"must return one integer tensor, but returns torch\.float32"):
        check(op, HONEST["torch.multinomial"])


@pytest.mark.parametrize("period", [2, 4])
def test_noise_that_repeats_every_few_rows_is_caught_among_many_outcomes(period):
    probabilities = (3 * torch.randn(16, 1000)).softmax(1).double()
    noise = torch.empty(128, period, 1000).exponential_().repeat(1, 16 // period, 1)
    problem = _frequencies.implausibility("result", (probabilities / noise).argmax(2).T, probabilities)
    assert "share their random numbers" in problem


@pytest.mark.parametrize("kept", [1, 2])
def test_either_side_of_a_filters_boundary_is_right_but_no_more(kept):
    logits, ours = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().repeat(16, 1), wb.ops["sample"]
    rest = ours.inputs(rows=16, vocab=4) | {"top_k": 0, "top_p": 0.4, "min_p": 0.0}
    op = top_k_op(
        inputs=lambda: {"logits": logits.to(torch.get_default_device())},
        distribution=lambda logits: ours.distribution(**rest | {"logits": logits}),
    )
    op.reference = lambda logits: logits.argmax(1)
    assert check(op, lambda logits: multinomial(top_k_probabilities(logits, kept)))
    with pytest.raises(wb.Mismatch, match="one of the 2 outcomes"):
        check(op, lambda logits: multinomial(top_k_probabilities(logits, 3)))

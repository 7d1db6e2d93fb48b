import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import serving_kernels as sk
import workbench as wb
from serving_kernels.moe.route import Rule
from serving_kernels.moe.route.reference import topk_route as reference
from tests.support import FLOATS, backends, gpu_backends, kernels, shifted
from workbench.model_shapes import Router, name_of

INF, NAN = math.inf, math.nan


def route(logits, top_k, device, bias=None, dtype=torch.float32, **options):
    bias = None if bias is None else torch.tensor(bias, dtype=torch.float32, device=device)
    return sk.topk_route(torch.tensor(logits, dtype=dtype, device=device), top_k, bias=bias, **options)


@backends
@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_by_hand(backend, device, dtype):
    plain = route([[0, 2, 1, -1]], 2, device, dtype=dtype, renormalize=False, scale=2, backend=backend)
    total = sum(map(math.exp, [0, 2, 1, -1]))
    assert plain.ids.tolist() == plain.logical_ids.tolist() == [[1, 2]]
    assert plain.weights.tolist()[0] == pytest.approx([2 * math.e**2 / total, 2 * math.e / total])
    assert [t.dtype for t in plain] == [torch.float32, torch.int32, torch.int32]
    renormalized = route([[0, 2, 1, -1]], 2, device, dtype=dtype, backend=backend)
    assert renormalized.weights.tolist()[0] == pytest.approx([math.e / (1 + math.e), 1 / (1 + math.e)])


@backends
@pytest.mark.parametrize("renormalize", [True, False])
def test_non_finite_rows_get_distinct_experts_and_finite_weights(backend, device, renormalize):
    logits = [[NAN] * 6, [-INF] * 6, [0, INF, 0, 0, 0, 0], [0, 1, 2, 3, 4, 5], [NAN, 1, NAN, 0, NAN, NAN]]
    weights, ids, _ = route(logits, 3, device, renormalize=renormalize, backend=backend)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [1, 0, 2], [5, 4, 3], [1, 3, 0]]
    assert weights[:3].tolist() == [[0, 0, 0]] * 3
    assert weights[4].tolist() == pytest.approx([math.e / (1 + math.e), 1 / (1 + math.e), 0])


@backends
@pytest.mark.parametrize(
    ("logits", "bias", "groups", "top_groups", "expected"),
    [
        pytest.param([0] * 8, [-3, -3, -1, -1.5, -3, -3, -3, -3], 4, 1, [2, 3], id="negative keys beat dropped groups"),
        pytest.param([0] * 6, [0.4, -0.4, -0.4, 0.2, 0.1, -0.4], 2, 1, [3, 4], id="groups rank by their top two"),
        pytest.param([0] * 6, [0.3, 0.3, -0.4, 0.4, 0.1, -0.4], 2, 1, [0, 1], id="a repeated maximum counts twice"),
        pytest.param([0, 3, 1, 2], [0] * 4, 4, 2, [1, 3], id="groups of one"),
        pytest.param([-INF] * 6, [-2, -2, -2, -1, -1, -1], 2, 1, [3, 4], id="only the bias decides"),
        pytest.param([0] * 8, [0] * 8, 4, 1, [0, 1], id="the lower group wins a tie"),
        pytest.param([0] * 64, [0] * 63 + [1e-6], 1, 1, [63, 0], id="a tiny bias is not rounded away"),
        pytest.param([0] * 257 + [4] + [0] * 41 + [5], None, 1, 1, [299, 257], id="300 experts"),
        pytest.param([-0.0, 0.0, -1], None, 1, 1, [0, 1], id="the two zeros tie"),
        pytest.param([40, 50, 45], None, 1, 1, [1, 2], id="saturated scores do not tie"),
    ],
)
def test_selection(backend, device, logits, bias, groups, top_groups, expected):
    options = {"scoring": "sigmoid", "groups": groups, "top_groups": top_groups, "backend": backend}
    assert route([logits], 2, device, bias, **options).ids.tolist() == [expected]


@backends
def test_bias_changes_the_selection_but_not_the_weights(backend, device):
    routing = route([[0] * 4], 2, device, [0, 5, 0, 1], scoring="sigmoid", scale=2.5, backend=backend)
    assert routing.ids.tolist() == [[1, 3]]
    assert routing.weights.tolist() == [[1.25, 1.25]]


@backends
def test_lower_id_wins_a_tie_in_any_row(backend, device):
    rows = 300 if device == "cuda" else 3
    assert (
        route([[1, 2, 2, 0, 2, 2]] * rows, 2, device, dtype=torch.bfloat16, backend=backend).ids.tolist()
        == [[1, 2]] * rows
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize("softcap", [0, 5])
@pytest.mark.parametrize(("bias", "groups"), [(torch.zeros(39), 1), (None, 3)], ids=["biased", "grouped"])
def test_equal_logits_tie_on_a_cpu_whatever_the_width_of_its_vectors(scoring, softcap, bias, groups):
    options = {"scoring": scoring, "softcap": softcap, "bias": bias, "groups": groups}
    selected = [sk.topk_route(torch.full((1, 39), step / 16), 2, **options).ids.tolist() for step in range(-64, 64)]
    assert selected == [[[0, 1]]] * 128


@backends
def test_no_tokens(backend, device):
    routing = sk.topk_route(torch.empty(0, 6, device=device), 2, post=sk.PostProcess(shared_experts=1), backend=backend)
    assert [tuple(t.shape) for t in routing] == [(0, 3), (0, 3), (0, 2)]


@st.composite
def rules(draw):
    groups, size = draw(st.sampled_from([1, 1, 2, 3, 8, 20])), draw(st.sampled_from([1, 2, 5, 32, 51]))
    top_groups = draw(st.integers(1, groups))
    top_k = draw(st.integers(1, min(10, top_groups * size)))
    scoring = draw(st.sampled_from(["softmax", "sigmoid", "sqrtsoftplus"]))
    rule = Rule(
        top_k, scoring, groups, top_groups, draw(st.booleans()), 2.5, draw(st.sampled_from([0.0, 0.0, 5.0, 30.0]))
    )
    return rule, groups * size


@kernels
@given(rules(), st.booleans(), st.sampled_from(FLOATS), st.booleans(), st.integers(0, 3), st.integers(0, 2**31))
def test_kernel_follows_the_reference(backend, device, shape, biased, dtype, rough, padding, seed):
    (rule, experts), rows = shape, 3 if (backend, device) == ("triton", "cpu") else 65
    torch.manual_seed(seed)
    logits = 2 * torch.randn(rows, experts, device=device)
    if rough:
        logits = logits.round()
        logits[0, ::2], logits[1, ::3] = NAN, -INF
    logits, _ = shifted(logits.to(dtype), padding, offset=padding)
    bias = torch.randn(experts, device=device) if biased else None
    assert_follows_the_reference(logits, bias, rule, backend)


@kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("router", dict.fromkeys(Router(*model[:3]) for model in wb.models.values()), ids=name_of)
def test_every_preset(backend, device, router, dtype):
    logits = torch.randn(2 if (backend, device) == ("triton", "cpu") else 200, router.experts, device=device)
    logits[::2].round_()
    bias = 0.1 * torch.randn(router.experts, device=device) if router.biased else None
    assert_follows_the_reference(logits.to(dtype), bias, router.rule, backend)


def assert_follows_the_reference(logits, bias, rule, backend):
    got = sk.topk_route(logits, bias=bias, backend=backend, **rule._asdict())
    inputs = {"logits": logits, "bias": bias, "rule": rule, "post": sk.PostProcess()}
    wb.ops["topk_route"].compare(
        got._asdict(), reference(logits.double(), bias, rule, sk.PostProcess())._asdict(), inputs
    )


@backends
def test_the_largest_shape(backend, device):
    logits = torch.randperm(1024, device=device)[None] / 100
    assert torch.equal(sk.topk_route(logits, 32, backend=backend).ids.long(), logits.topk(32).indices)


@kernels
@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_among_many_experts_go_by_id(backend, device, dtype):
    logits = torch.randint(-2, 2, (3, 200), device=device).to(dtype)
    logits[0], logits[1, 3::5] = -1.5, NAN
    expected = logits.nan_to_num(-9).sort(descending=True, stable=True).indices[:, :32]
    assert sk.topk_route(logits, 32, backend=backend).ids.tolist() == expected.tolist()


@gpu_backends
def test_offsets_past_32_bits(backend, device):
    logits = torch.empty(70_000, 32_768, dtype=torch.bfloat16, device=device)[:, :8].zero_()
    logits[-1, 5] = 1
    post = sk.PostProcess(load=torch.zeros(8, dtype=torch.int64, device=device))
    assert sk.topk_route(logits, 2, post=post, backend=backend).ids.tolist() == [[0, 1]] * 69_999 + [[5, 0]]
    assert post.load.tolist() == [70_000, 69_999, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [[1.0]]}, TypeError, "logits is list"),
        ({"logits": torch.zeros(10)}, ValueError, r"logits has shape \[10\]"),
        ({"logits": torch.zeros(2, 10).double()}, TypeError, "logits is torch.float64"),
        ({"logits": torch.zeros(10, 2).T}, ValueError, "logits has stride 2"),
        ({"logits": torch.zeros(1, 1025)}, ValueError, "1025 experts"),
        ({"logits": torch.empty(2**31, 2, device="meta")}, ValueError, "2147483648 rows but must have at most"),
        ({"logits": torch.zeros(1, 64), "top_k": 33}, ValueError, "top_k is 33 but must be 1 to 32"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"top_k": 2.0}, TypeError, "top_k is float"),
        ({"top_k": 6, "groups": 2}, ValueError, "top_k is 6 but must be 1 to 5"),
        ({"groups": 4}, ValueError, "groups is 4, which does not divide 10"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups is 3"),
        ({"bias": torch.zeros(9)}, ValueError, "bias has 9 entries but logits has 10 experts"),
        ({"bias": torch.zeros(10, device="meta")}, ValueError, "bias is on meta"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'"),
        ({"scale": NAN}, ValueError, "scale is nan"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"renormalize": "no"}, ValueError, "renormalize is 'no'"),
        ({"post": {}}, TypeError, "post is dict"),
        ({"backend": "fast"}, ValueError, "backend is 'fast' but topk_route has"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sk.topk_route(**{"logits": torch.zeros(2, 10), "top_k": 2} | change)


@backends
def test_sqrt_softplus_keeps_tiny_scores(backend, device):
    weights = route([[-80, -81, -200]], 2, device, scoring="sqrtsoftplus", renormalize=False, backend=backend).weights
    assert weights.tolist()[0] == pytest.approx([math.exp(-40), math.exp(-40.5)], rel=1e-4, abs=0)


@backends
@pytest.mark.parametrize("renormalize", [True, False])
def test_a_capped_row_maximum_cancels_itself_exactly(backend, device, renormalize):
    logits = [[1e9 * peak, 0] for peak in range(1, 7)]
    routing = route(logits, 2, device, softcap=1e10, renormalize=renormalize, backend=backend)
    assert routing.weights.tolist() == [[1, 0]] * 6


@backends
@pytest.mark.parametrize("count", [2, 3])
def test_results_go_into_the_tensors_given(backend, device, count):
    logits, post = torch.randn(3, 8, device=device), sk.PostProcess(shared_experts=1)
    expected = sk.topk_route(logits, 2, post=post, backend=backend)
    out = tuple(torch.full_like(tensor, 77) for tensor in expected[:count])
    routing = sk.topk_route(logits, 2, post=post, out=out, backend=backend)
    assert [got is given for got, given in zip(routing, out, strict=False)] == [True] * count
    assert all(map(torch.equal, routing, expected))


@pytest.mark.parametrize(
    ("out", "said"),
    [
        (lambda logits, weights, ids: weights, "out is Tensor"),
        (lambda logits, weights, ids: (ids, weights), r"out\[0\] is torch.int32"),
        (lambda logits, weights, ids: (weights, ids[:2]), r"out\[1\] has shape \[2, 2\]"),
        (lambda logits, weights, ids: (logits[:, :2], ids), "must be contiguous"),
        (lambda logits, weights, ids: (logits.view(-1, 2)[1:4], ids), r"out\[0\] overlaps logits"),
        (lambda logits, weights, ids: (weights, ids, ids), r"out\[2\] overlaps out\[1\]"),
    ],
)
def test_bad_output_tensors_are_refused(out, said):
    logits = torch.randn(3, 8)
    with pytest.raises((TypeError, ValueError), match=said):
        sk.topk_route(logits, 2, out=out(logits, torch.empty(3, 2), torch.empty(3, 2, dtype=torch.int32)))

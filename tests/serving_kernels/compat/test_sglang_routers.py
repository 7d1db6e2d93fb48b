import struct

import pytest
import torch

from serving_kernels.compat import sgl_kernel, vllm
from serving_kernels.compat import sglang as shim
from tests.serving_kernels.compat import contract
from tests.serving_kernels.compat.contract import PadRows, assert_same_routing, real
from tests.support import devices

TOKENS, EXPERTS, ROUTED = 6, 64, 4
GROUPED = {"num_expert_group": 8, "topk_group": 3}
SCALED = {"routed_scaling_factor": 2.5}
FOLDED = {**SCALED, "apply_routed_scaling_factor_on_output": True}
SOFTMAX = {"scoring_func": "softmax"}
# The options of `moe_fused_gate`, and what they mean in the contract's terms. `shared` is the shared columns' weight.
CASES = {
    "defaults": ({}, {}),
    "grouped": (GROUPED | FOLDED, {"groups": 8, "kept": 3, "scale": 2.5}),
    "scale left to the caller": (SCALED | {"num_fused_shared_experts": 2}, {"shared": 0.4}),
    "scale folded": (FOLDED | {"num_fused_shared_experts": 1}, {"scale": 2.5, "shared": 1}),
    "not renormalised": (FOLDED | {"renormalize": False}, {"scale": 2.5, "epsilon": None}),
    "no factor": (FOLDED | {"routed_scaling_factor": None, "num_fused_shared_experts": 1}, {"shared": 1}),
    "epsilon": (
        FOLDED | {"renormalize_epsilon": 0.5, "num_fused_shared_experts": 1},
        {"epsilon": 0.5, "scale": 2.5, "shared": 1},
    ),
    "sqrtsoftplus": ({"scoring_func": "SqrtSoftplus"}, {}),
    "log1p": ({"scoring_func": "sqrtsoftplus", "sqrtsoftplus_log1p": True, "renormalize_epsilon": 1e-20}, {}),
    "a cap is for softmax only": ({"moe_softcapping": 2.0}, {}),
    "softmax without bias": (SOFTMAX | {"bias": None, "moe_softcapping": 3.0}, {"cap": 3, "logit_bias": None}),
    "softmax with bias": (SOFTMAX | {"renormalize": False}, {"epsilon": None}),
    "softmax with cap and bias": (SOFTMAX | {"moe_softcapping": 3.0}, {"cap": 3}),
}
cases = pytest.mark.parametrize("case", CASES)


def gate_case(case, device):
    """The arguments, and what the contract says that they give. Both tensors are bf16, whose sum would round."""
    options, meaning = CASES[case]
    scoring, shared = options.get("scoring_func", "sigmoid").lower(), options.get("num_fused_shared_experts", 0)
    bias = (0.3 * torch.randn(EXPERTS)).to(device, torch.bfloat16)
    rule = {"logit_bias" if scoring == "softmax" else "bias": bias, "epsilon": 0} | meaning
    shared_weights = torch.full((TOKENS, shared), rule.pop("shared", 0), dtype=torch.float32)
    shared_ids = torch.arange(EXPERTS, EXPERTS + shared, dtype=torch.int32).expand(TOKENS, -1)
    scores = contract.clear_logits(TOKENS, EXPERTS, ROUTED, scoring, torch.bfloat16, device, **rule)
    weights, ids = contract.route(scores, ROUTED, scoring, **rule)
    expected = torch.cat([weights, shared_weights], 1), torch.cat([ids, shared_ids], 1)
    return {"scores": scores, "bias": bias, "topk": ROUTED + shared} | options, expected


def real_gate():
    return real("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate


@devices
@cases
def test_the_gate_keeps_the_contract(case, device):
    arguments, expected = gate_case(case, device)
    weights, ids = shim.moe_fused_gate(**arguments)
    assert_same_routing((weights, ids), expected)
    assert torch.equal(ids[:, ROUTED:].cpu(), expected[1][:, ROUTED:])


@pytest.mark.gpu
@cases
def test_the_gate_matches_the_real_one(case):
    arguments, _ = gate_case(case, "cuda")
    assert_same_routing(shim.moe_fused_gate(**arguments), real_gate()(**arguments))


# The real function has to pass these too, which shows that they state its behaviour.
@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("real", marks=pytest.mark.gpu)]
)
def gate_and_device(request):
    return (real_gate(), "cuda") if request.param == "real" else (shim.moe_fused_gate, request.param)


@pytest.mark.parametrize("case", ["scale folded", "epsilon"])
def test_padded_rows_are_empty_in_every_column(case, gate_and_device):
    gate, device = gate_and_device
    arguments, (weights, ids) = gate_case(case, device)
    arguments["scores"][4:], weights[4:], ids[4:] = torch.nan, 0, -1
    live = torch.tensor([4], dtype=torch.int32, device=device)
    assert_same_routing(gate(**arguments, num_token_non_padded=live), (weights, ids))


def test_marked_tokens_take_the_other_bias(gate_and_device):
    gate, device = gate_and_device
    arguments, (weights, ids) = gate_case("defaults", device)
    other = torch.zeros_like(arguments["bias"])
    other[10 : 10 + ROUTED] = 2
    weights[1::2], ids[1::2] = contract.route(arguments["scores"][1::2], ROUTED, "sigmoid", bias=other, epsilon=0)
    input_ids = torch.tensor([5, 9] * 3, device=device)
    assert_same_routing(gate(**arguments, bias_alt=other, input_ids=input_ids, bias_alt_token_id=9), (weights, ids))


def test_the_packed_form_is_the_id_over_the_bf16_weight(gate_and_device):
    gate, device = gate_and_device
    arguments, _ = gate_case("scale folded", device)
    packed, live = torch.ones(TOKENS, ROUTED + 1, dtype=torch.int32, device=device), torch.tensor([5], device=device)
    arguments["routed_scaling_factor"] = -2.5  # a sign bit must not reach the id
    weights, ids = gate(**arguments, num_token_non_padded=live.int(), packed_out=packed)
    pairs = zip(ids.flatten().tolist(), weights.bfloat16().flatten().tolist(), strict=True)
    expected = [expert * 2**16 + int.from_bytes(struct.pack(">f", weight)[:2]) for expert, weight in pairs]
    assert packed.flatten().tolist() == expected


def test_the_scores_may_be_transposed(gate_and_device):
    gate, device = gate_and_device
    arguments, expected = gate_case("defaults", device)
    assert_same_routing(gate(**arguments | {"scores": arguments["scores"].T.contiguous().T}), expected)


@devices
@pytest.mark.parametrize(
    "case", ["defaults", "grouped", "scale left to the caller", "scale folded", "not renormalised"]
)
def test_biased_grouped_topk_keeps_the_contract(case, device):
    arguments, expected = gate_case(case, device)
    scores, bias = arguments.pop("scores"), arguments.pop("bias")
    found = shim.biased_grouped_topk(torch.empty(TOKENS, 2), scores, bias, **{"renormalize": True} | arguments)
    assert_same_routing(found, expected)


@devices
@pytest.mark.parametrize("case", ["scale folded", "epsilon", "softmax with bias"])
@pytest.mark.parametrize(
    ("counts", "live", "padding"),
    [
        ([2, 1], None, [2, 4, 5]),
        ([0, 2, 1], None, [0, 1, 5]),
        ([2**63 - 1] * 2, None, []),  # how SGLang switches the mask off in a captured graph
        ([1, 3], 5, [1, 2, 5]),
    ],
)
def test_each_ranks_padding_rows_are_empty(case, counts, live, padding, device):
    arguments, (weights, ids) = gate_case(case, device)
    arguments["scores"][padding], weights[padding], ids[padding] = torch.nan, 0, -1
    arguments["num_token_non_padded"] = live and torch.tensor([live], dtype=torch.int32, device=device)
    packed = torch.ones_like(ids, device=device)
    found = shim.moe_fused_gate(**arguments, dp_real_rows=torch.tensor(counts, device=device), packed_out=packed)
    assert_same_routing(found, (weights, ids))
    assert (packed[padding] == -(2**16)).all()


def test_ranks_may_have_no_rows():
    weights, ids = shim.moe_fused_gate(torch.empty(0, 8), torch.zeros(8), 2, dp_real_rows=torch.tensor([0, 0]))
    assert weights.shape == ids.shape == (0, 2)


@devices
@pytest.mark.parametrize("bias_shape", [(EXPERTS,), (TOKENS, EXPERTS)])
def test_biased_grouped_topk_masks_padding_and_says_so(bias_shape, device):
    arguments, (weights, ids) = gate_case("grouped", device)
    scores, bias = arguments.pop("scores"), arguments.pop("bias").expand(bias_shape)
    rows = PadRows(torch.tensor([1, 2], dtype=torch.int32, device=device))
    weights[[1, 2, 5]], ids[[1, 2, 5]] = 0, -1
    found = shim.biased_grouped_topk(scores, scores, bias, renormalize=True, dp_pad_rows=rows, **arguments)
    assert_same_routing(found, (weights, ids))
    assert rows.masked
    with pytest.raises(TypeError, match="dp_pad_rows is Tensor but must have `real_rows`"):
        shim.biased_grouped_topk(scores, scores, bias, 2, True, dp_pad_rows=rows.real_rows)


@devices
@pytest.mark.parametrize(
    "case", ["defaults", "grouped", "scale left to the caller", "scale folded", "not renormalised"]
)
def test_each_token_may_have_its_own_bias(case, device):
    calls, expected = zip(*(gate_case(case, device) for _ in range(2)), strict=True)
    scores = torch.cat([call.pop("scores") for call in calls])
    bias = torch.cat([call.pop("bias").expand(TOKENS, -1) for call in calls])
    found = shim.biased_grouped_topk(scores, scores, bias, **{"renormalize": True} | calls[0])
    assert_same_routing(found, [torch.cat(parts) for parts in zip(*expected, strict=True)])


def test_a_bias_per_token_treats_ties_and_nan_as_a_shared_bias_does():
    scores, bias = torch.randn(5, 16).round(), torch.full((16,), -2.0)
    scores[0], scores[1, ::3], scores[2] = torch.nan, torch.nan, 0
    shared, each = (shim.biased_grouped_topk(scores, scores, b, 3, True, 4, 2) for b in (bias, bias.expand(5, -1)))
    torch.testing.assert_close(each, shared)
    with pytest.raises(ValueError, match=r"correction_bias has shape \[4, 16\] but must have \[5, 16\]"):
        shim.biased_grouped_topk(scores, scores, bias.expand(4, -1), 3, True)


def strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


@devices
@pytest.mark.parametrize("case", ["grouped", "sqrtsoftplus", "softmax with bias"])
def test_every_tensor_may_be_strided(case, device):
    arguments, (weights, ids) = gate_case(case, device)
    weights[5], ids[5] = 0, -1
    arguments |= {"bias_alt": arguments["bias"], "bias_alt_token_id": 1, "packed_out": ids.to(device, copy=True)}
    arguments |= {"input_ids": torch.arange(TOKENS).to(device), "dp_real_rows": torch.tensor([3, 2], device=device)}
    arguments = {name: strided(value) if torch.is_tensor(value) else value for name, value in arguments.items()}
    assert_same_routing(shim.moe_fused_gate(**arguments), (weights, ids))


@devices
def test_the_other_functions_take_strided_tensors_too(device):
    arguments, expected = gate_case("defaults", device)
    scores, bias = arguments["scores"], strided(arguments["bias"])
    out = [torch.empty_like(tensor, device=device) for tensor in expected]
    sgl_kernel.topk_sigmoid(*out, scores, True, bias)
    assert_same_routing(out, expected)
    assert_same_routing(shim.biased_grouped_topk(scores, scores, bias, ROUTED, True), expected)
    assert_same_routing(vllm.grouped_topk(scores, scores, ROUTED, True, 1, 1, "sigmoid", 1.0, bias), expected)
    aligned = shim.moe_align_block_size(strided(out[1]), 4, EXPERTS, pad_expert_ids=True)
    assert contract.int32_lists(aligned) == contract.align(out[1], range(EXPERTS), 4, len(aligned[0]))


def test_a_factor_of_zero_leaves_the_shared_weight_at_one():
    weights, _ = shim.biased_grouped_topk(torch.empty(1, 2), torch.randn(1, 8), torch.zeros(8), 3, True, 1, 1, 1, 0.0)
    assert weights[0, 2] == 1


def test_a_group_counts_its_largest_score_twice_if_it_occurs_twice():
    scores = torch.tensor([[0.8, 0.8, 0.1, 0.9, 0.6, 0.1]]).logit()
    assert shim.moe_fused_gate(scores, torch.zeros(6), 2, num_expert_group=2)[1].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (SOFTMAX | GROUPED, NotImplementedError, "num_expert_group"),
        ({"bias": None}, ValueError, "bias is None"),
        ({"scoring_func": "relu"}, ValueError, "'relu'"),
        ({"num_fused_shared_experts": 2}, ValueError, "topk is 2 but must exceed num_fused_shared_experts"),
        ({"input_ids": torch.zeros(3)}, ValueError, "input_ids needs"),
        (
            {"input_ids": torch.zeros(1), "bias_alt": torch.zeros(8), "bias_alt_token_id": 0},
            ValueError,
            "input_ids has",
        ),
        ({"dp_real_rows": torch.tensor([1, 1])}, ValueError, "dp_real_rows has 2 ranks, which cannot share 3 rows"),
        ({"dp_real_rows": torch.zeros(0, dtype=torch.int64)}, ValueError, "dp_real_rows has 0 ranks"),
        ({"dp_real_rows": torch.ones(3)}, TypeError, "dp_real_rows is torch.float32"),
        ({"dp_real_rows": [1]}, TypeError, "dp_real_rows is list"),
        ({"dp_real_rows": torch.tensor([1], device="meta")}, ValueError, "dp_real_rows is on meta"),
        ({"packed_out": torch.zeros(3, 2)}, ValueError, "packed_out.dtype"),
        ({"packed_out": torch.zeros(3, 3, dtype=torch.int32)}, ValueError, "packed_out has shape"),
    ],
)
def test_the_gate_refuses(options, error, message):
    with pytest.raises(error, match=message):
        shim.moe_fused_gate(**{"scores": torch.zeros(3, 8), "bias": torch.zeros(8), "topk": 2} | options)


@pytest.mark.parametrize(
    ("rows", "bias", "error", "message"),
    [
        (2, (8,), ValueError, "hidden_states has 2 rows"),
        (3, (8,), ValueError, "topk_group is None"),
    ],
)
def test_biased_grouped_topk_refuses(rows, bias, error, message):
    with pytest.raises(error, match=message):
        shim.biased_grouped_topk(torch.empty(rows, 2), torch.zeros(3, 8), torch.zeros(bias), 2, True, 2)

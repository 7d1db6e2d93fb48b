"""SGLang's and vLLM's `fused_experts`, with stand-ins for their config classes."""

import dataclasses
import enum
from types import SimpleNamespace

import pytest
import torch

import serving_kernels as sk
import workbench as wb
from serving_kernels.compat import sglang, vllm
from tests.serving_kernels.compat.contract import real
from workbench.declaring import make_inputs

SMALL = {"tokens": 5, "experts": 4, "top_k": 2, "hidden": 256, "intermediate": 128}
KINDS = [{}, {"format": "fp8", "activation": "gelu"}, {"activation": "gpt_oss"}]


def layer(**case):
    given = make_inputs(wb.ops["fused_experts"], SMALL | case)
    return given["hidden"], given["experts"], given["weights"], given["ids"]


def runner_config(**changes):
    unset = dict.fromkeys(["routed_scaling_factor", "gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"])
    off = dict.fromkeys(["no_combine", "apply_router_weight_on_input"], False)
    on = dict.fromkeys(["is_gated", "inplace", "gate_up_interleaved"], True)
    return SimpleNamespace(**unset | off | on | {"activation": "silu"} | changes)


def call_sglang(hidden, experts, weights, ids, config, function=sglang.fused_experts, **changes):
    is_fp8 = experts.down_scale is not None
    options = {"use_fp8_w8a8": is_fp8, "block_shape": [128, 128] if is_fp8 else None}
    options |= {"w1_scale": experts.gate_up_scale, "w2_scale": experts.down_scale}
    arguments = hidden, experts.gate_up, experts.down, (weights, ids, None), config
    return function(*arguments, experts.gate_up_bias, experts.down_bias, **options | changes)


def call_vllm(hidden, experts, weights, ids, quant=None, **options):
    config = dict.fromkeys(["use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "use_fp8_w8a16"], False)
    config |= dict.fromkeys(["ocp_mx_scheme", "w1_zp", "w2_zp", "a1_scale", "a2_scale"])
    config |= {"use_fp8_w8a8": experts.down_scale is not None, "block_shape": [128, 128]}
    config |= {"w1_scale": experts.gate_up_scale, "w2_scale": experts.down_scale}
    config |= {"w1_bias": experts.gate_up_bias, "w2_bias": experts.down_bias} | (quant or {})
    arguments = hidden, experts.gate_up, experts.down, weights, ids
    return vllm.fused_experts(*arguments, quant_config=SimpleNamespace(**config), **options)


@pytest.mark.parametrize("inplace", [True, False])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_sglang(kind, inplace):
    hidden, experts, weights, ids = layer(**kind)
    expected = sk.fused_experts(hidden, experts, 2.5 * weights, ids)
    is_gpt_oss = experts.activation == "gpt_oss"
    activation = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0} if is_gpt_oss else {"activation": experts.activation}
    config = runner_config(inplace=inplace, routed_scaling_factor=2.5, **activation)
    got = call_sglang(hidden, experts, weights, ids, config)
    assert (torch.equal(got, expected), got is hidden) == (True, inplace)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["16-bit", "fp8"])
def test_sglang_agrees_with_the_real_one(format):
    theirs = real("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe").fused_experts_impl
    given = layer(format=format)

    def engine(hidden, w1, w2, routing, config, *biases, **options):
        return theirs(hidden, w1, w2, *routing[:2], *biases, routed_scaling_factor=2.5, **options)

    config = runner_config(inplace=False, routed_scaling_factor=2.5)
    expected = call_sglang(*given, config, engine)
    torch.testing.assert_close(call_sglang(*given, config), expected, rtol=0, atol=0.05 * expected.abs().max().item())


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_vllm(kind):
    given = layer(**kind)
    activation = enum.Enum("MoEActivation", {"IT": given[1].activation.replace("gpt_oss", "swigluoai")}).IT
    assert torch.equal(call_vllm(*given, activation=activation), sk.fused_experts(*given))


def test_vllm_runs_only_the_experts_that_its_map_gives_this_rank():
    hidden, experts, weights, ids = layer()
    own = dataclasses.replace(experts, gate_up=experts.gate_up[2:], down=experts.down[2:])
    expert_map = torch.tensor([-1, -1, 0, 1], dtype=torch.int32, device=ids.device)
    got = vllm.fused_experts(hidden, own.gate_up, own.down, weights, ids, global_num_experts=4, expert_map=expert_map)
    torch.testing.assert_close(got, sk.fused_experts(hidden, experts, weights * (ids >= 2), ids))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda given: call_sglang(*given, runner_config(no_combine=True)), "no_combine is set"),
        (lambda given: call_sglang(*given, runner_config(gemm1_clamp_limit=7.0)), "gemm1_clamp_limit=7.0"),
        (lambda given: call_sglang(*given, runner_config(is_gated=False)), "is_gated=False"),
        (lambda given: call_sglang(*given, runner_config(), block_shape=None), "block_shape is None"),
        (lambda given: call_sglang(*given, runner_config(), a1_scale=torch.ones(2)), "a1_scale is set"),
        (lambda given: call_vllm(*given, activation="relu2_no_mul"), "activation is 'relu2_no_mul'"),
        (lambda given: call_vllm(*given, apply_router_weight_on_input=True), "apply_router_weight_on_input is set"),
        (lambda given: call_vllm(*given, {"use_fp8_w8a16": True}), "use_fp8_w8a16 is set"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(call, said):
    with pytest.raises(NotImplementedError, match=said):
        call(layer(format="fp8"))

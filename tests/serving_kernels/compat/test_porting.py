"""Porting must take only a changed import. This covers signatures, graphs, torch.compile and launch counts."""

import ast
import inspect
from pathlib import Path

import pytest
import torch

import workbench as wb
from serving_kernels import compat
from serving_kernels.compat import sgl_kernel, sglang, vllm, xgrammar
from tests.serving_kernels.compat.contract import PadRows, mask_inputs, real
from tests.support import devices
from workbench.common import capture

SIGNATURES = {
    sgl_kernel.moe_sum_reduce: "(input_tensor, output_tensor, routed_scaling_factor=0)",
    sgl_kernel.moe_sum: "(input_tensor, output_tensor)",
    sgl_kernel.topk_softmax: "(topk_weights, topk_ids, gating_output, renormalize=False, moe_softcapping=0.0, "
    "correction_bias=None)",
    sgl_kernel.topk_sigmoid: "(topk_weights, topk_ids, gating_output, renormalize=False, correction_bias=None)",
    sgl_kernel.apply_token_bitmask_inplace_cuda: "(logits, bitmask, indices=None)",
    sglang.moe_fused_gate: "(scores, bias, topk, scoring_func='sigmoid', num_fused_shared_experts=0, renormalize=True, "
    "routed_scaling_factor=1.0, apply_routed_scaling_factor_on_output=False, moe_softcapping=0.0, num_expert_group=1, "
    "topk_group=1, *, bias_alt=None, input_ids=None, bias_alt_token_id=None, num_token_non_padded=None, "
    "dp_real_rows=None, renormalize_epsilon=0.0, packed_out=None, sqrtsoftplus_log1p=False)",
    sglang.biased_grouped_topk: "(hidden_states, gating_output, correction_bias, topk, renormalize, "
    "num_expert_group=None, topk_group=None, num_fused_shared_experts=0, routed_scaling_factor=None, "
    "apply_routed_scaling_factor_on_output=False, dp_pad_rows=None)",
    sglang.moe_align_block_size: "(topk_ids, block_size, num_experts, ignore_invalid_expert=False, *, "
    "return_inactive_prefix_count=False, pad_expert_ids=False)",
    sglang.fused_experts: "(hidden_states, w1, w2, topk_output, moe_runner_config, b1=None, b2=None, "
    "use_fp8_w8a8=False, use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False, per_channel_quant=False, "
    "w1_scale=None, w2_scale=None, w1_zp=None, w2_zp=None, a1_scale=None, a2_scale=None, block_shape=None, a1_q=None, "
    "fuse_swiglu_interleaved=False)",
    vllm.fused_experts: "(hidden_states, w1, w2, topk_weights, topk_ids, activation='silu', "
    "apply_router_weight_on_input=False, global_num_experts=-1, expert_map=None, quant_config=None)",
    vllm.grouped_topk: "(hidden_states, gating_output, topk, renormalize, num_expert_group=0, topk_group=0, "
    "scoring_func='softmax', routed_scaling_factor=1.0, e_score_correction_bias=None, is_padding=None)",
    vllm.fused_topk: "(hidden_states, gating_output, topk, renormalize, indices_type=None, scoring_func='softmax')",
    vllm.moe_align_block_size: "(topk_ids, block_size, num_experts, expert_map=None, pad_sorted_ids=False, "
    "ignore_invalid_experts=False, return_scatter_idx=False)",
    xgrammar.apply_token_bitmask_inplace: "(logits, bitmask, *, vocab_size=None, indices=None, backend='auto')",
}


def signature(function, without=()):
    parameters = [
        parameter for name, parameter in inspect.signature(function).parameters.items() if name not in without
    ]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_signatures_are_pinned():
    modules = [getattr(compat, name) for name in compat.__all__]
    functions = [getattr(module, name) for module in modules for name in module.__all__]
    assert {function: signature(function) for function in functions} == SIGNATURES


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("xgrammar", xgrammar.apply_token_bitmask_inplace),
        pytest.param("sglang.kernels.ops.moe.moe_fused_gate", sglang.moe_fused_gate, marks=pytest.mark.gpu),
        *(pytest.param("sgl_kernel", getattr(sgl_kernel, name), marks=pytest.mark.gpu) for name in sgl_kernel.__all__),
    ],
)
def test_the_signatures_are_the_real_ones(module, function):
    theirs = getattr(real(module), function.__name__)
    newer = {"dp_real_rows"} - inspect.signature(theirs).parameters.keys()  # SGLang 0.5 lacks it
    assert signature(function, without=newer) == signature(theirs)


def test_no_engine_is_imported():
    nodes = [
        node for path in Path(compat.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert "torch" in imported
    assert not {name.partition(".")[0] for name in imported} & set(compat.__all__)


def inputs(device, tokens=5):
    logits, bitmask = mask_inputs(tokens, 100, 3, device=device)
    scores, bias, x = (torch.randn(shape).to(device) for shape in [(tokens, 8), (8,), (tokens, 2, 16)])
    return [scores, bias, x, logits, bitmask, torch.randint(1, tokens, (1,), dtype=torch.int32).to(device)]


def step(scores, bias, x, logits, bitmask, live):
    """Every shim, with the options that add torch operations."""
    routed = [(torch.empty_like(scores[:, :2]), live.new_empty(len(scores), 2)) for _ in range(2)]
    sums, masked = [torch.empty_like(x[:, 0]) for _ in range(2)], [logits.clone() for _ in range(2)]
    packed, expert_map = live.new_empty(len(scores), 3), bias.argsort().int().clamp(max=4) - 1
    sgl_kernel.topk_softmax(*routed[0], scores, True, 3.0, bias)
    sgl_kernel.topk_sigmoid(*routed[1], scores, True, bias)
    sgl_kernel.moe_sum_reduce(x, sums[0], 2.5)
    sgl_kernel.moe_sum(x, sums[1])
    sgl_kernel.apply_token_bitmask_inplace_cuda(masked[0], bitmask, live)
    xgrammar.apply_token_bitmask_inplace(masked[1], bitmask)
    gated = sglang.moe_fused_gate(
        scores, bias, 3, num_fused_shared_experts=1, num_token_non_padded=live, renormalize_epsilon=0.1,
        packed_out=packed, bias_alt=-bias, input_ids=bitmask[:, 0] & 1, bias_alt_token_id=1, dp_real_rows=live - 1,
    )  # fmt: skip
    grouped = vllm.grouped_topk(x, scores, 2, True, 2, 1, is_padding=scores[:, 0] > 0)
    return [
        (routed, sums, masked, packed, gated, grouped),
        sglang.biased_grouped_topk(x, scores, bias, 3, True, 2, 1, 1, 2.5),
        sglang.biased_grouped_topk(x, scores, scores.cos(), 3, True, 2, 1, 1, 2.5, dp_pad_rows=PadRows(live)),
        vllm.fused_topk(x, scores, 2, True, torch.int64),
        sglang.moe_align_block_size(gated[1], 4, 9, return_inactive_prefix_count=True, pad_expert_ids=True),
        vllm.moe_align_block_size(grouped[1], 4, 8, expert_map),
        vllm.moe_align_block_size(grouped[1], 4, 8, expert_map, True, True, True),
    ]


narrow_mask = pytest.mark.filterwarnings("ignore:The bitmask covers only")


@devices
@narrow_mask
def test_they_compile_into_one_graph(device):
    arguments = inputs(device)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), step(*arguments))


@pytest.mark.gpu
@narrow_mask
def test_a_cuda_graph_sees_new_inputs():
    arguments = inputs("cuda")
    step(*arguments)
    graph, results = capture(lambda: step(*arguments))
    for argument, fresh in zip(arguments, inputs("cuda"), strict=True):
        argument.copy_(fresh)
    graph.replay()
    torch.testing.assert_close(results, step(*arguments), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_usual_calls_add_no_more_launches_than_documented():
    scores, bias, x, logits, bitmask, live = inputs("cuda")
    weights, ids = sglang.moe_fused_gate(scores, bias, 2)
    max_launches = {
        "moe_sum_reduce": (1, sgl_kernel.moe_sum_reduce, x, torch.empty_like(x[:, 0]), 2.5),
        "topk_softmax": (1, sgl_kernel.topk_softmax, weights, ids, scores, True, 3.0),
        "topk_sigmoid": (1, sgl_kernel.topk_sigmoid, weights, ids, scores, True, bias),
        "sgl_kernel's bitmask": (1, sgl_kernel.apply_token_bitmask_inplace_cuda, logits, bitmask, live),
        "xgrammar's bitmask": (1, xgrammar.apply_token_bitmask_inplace, logits[:, :96], bitmask),
        "biased_grouped_topk": (1, sglang.biased_grouped_topk, x, scores, bias, 3, True, 2, 1, 1, 2.5),
        "grouped_topk": (1, vllm.grouped_topk, x, scores, 2, True, 2, 1),
        "fused_topk": (3, vllm.fused_topk, x, scores, 2, True),
        "SGLang's align": (3, sglang.moe_align_block_size, ids, 4, 8),
        "vLLM's align, whole blocks": (1, vllm.moe_align_block_size, ids[:4], 4, 8),
        "vLLM's align, ragged": (3, vllm.moe_align_block_size, ids, 4, 8),
    }
    counts = {name: wb.count_launches(*call) for name, (_, *call) in max_launches.items()}
    assert {name: count for name, count in counts.items() if not 1 <= count <= max_launches[name][0]} == {}

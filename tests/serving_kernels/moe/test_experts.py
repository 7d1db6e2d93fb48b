"""`fused_experts` and `moe_layer`. The declarations' own checks cover layouts, absent slots and the activations."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import serving_kernels as sk
import workbench as wb
from serving_kernels.moe.experts import FP8, triton_impl
from serving_kernels.moe.experts.product_kernels import Product, fitted
from serving_kernels.runtime import compile_only
from tests.support import DEVICE
from workbench.checking import Expectation
from workbench.common import capture
from workbench.declaring import MarkedAllocations, make_inputs
from workbench.model_shapes import cases_of

OP, LAYER = wb.ops["fused_experts"], wb.ops["moe_layer"]
SMALL = {"tokens": 3, "experts": 2, "top_k": 2, "hidden": 40, "intermediate": 24}
# Neither size is a multiple of a block of scales, so the up rows start in the middle of one.
RAGGED_FP8 = SMALL | {"format": "fp8", "hidden": 264, "intermediate": 136}


def assert_out_is_right(inputs):
    Expectation(OP, inputs).verify({"out": inputs["out"]})


DOTS = {"DOTS": True, "UP_N": 8, "DOWN_N": 8, "UP_WARPS": 1, "DOWN_WARPS": 1, "DOWN_STAGES": 2}
GPT_OSS = {"activation": "gpt_oss", "routing": "invalid"}
WAYS = {
    "quantised in the epilogue": (RAGGED_FP8 | {"routing": "invalid"}, {"UP_N": 128, "DOWN_N": 256, "TALL": False}),
    "split and quantised inline": (
        RAGGED_FP8 | {"activation": "gpt_oss", "tokens": 1},
        {"SPLIT_K": 2, "INLINE_QUANT": True, "DOWN_N": 128},
    ),
    "quantised by the second product": (RAGGED_FP8 | {"routing": "one expert"}, {"INLINE_QUANT": True, "DOWN_N": 128}),
    "joined, with two tiles a program": (RAGGED_FP8 | {"intermediate": 128}, {"JOINED": True, "DOWN_TILES": 2}),
    "not sorted": (SMALL | GPT_OSS | {"tokens": 5, "hidden": 72}, {"SPLIT_K": 8, "SORT": False, "JOINED": True}),
    # Each expert gets one slot from each token, so its last block just fits in the short tile, or just does not.
    "a short last block": (SMALL | {"tokens": 48}, {"BLOCK_M": 32, "SHORT_M": 16, "TALL": False}),
    "a longer last block": (SMALL | {"tokens": 17}, {"BLOCK_M": 32, "SHORT_M": 16}),
    "dots with biases": (SMALL | GPT_OSS | {"experts": 3, "top_k": 3, "tokens": 2, "shared": True}, DOTS),
    "dots in several steps": (RAGGED_FP8 | {"tokens": 1, "top_k": 3, "experts": 3, "hidden": 520}, DOTS),
}


@pytest.mark.parametrize(("case", "config"), WAYS.values(), ids=WAYS)
def test_each_way_through_the_kernels(case, config):
    given = make_inputs(OP, case)
    with MarkedAllocations():
        OP["triton"](**given, **config)
    assert_out_is_right(given)


def test_the_float64_result_of_fp8_experts_still_quantises_the_activations():
    """Without that it would be 4% from every right kernel, and `tune_moe` would reject them all."""
    expected = Expectation(OP, make_inputs(OP, RAGGED_FP8))
    precise, native = expected.precise["out"], expected.native["out"]
    assert precise.dtype == torch.float64
    assert (precise - native).norm() < 0.02 * precise.norm()


def test_the_reference_is_the_formula():
    given = make_inputs(OP, SMALL | {"routing": "invalid", "shared": True})
    hidden, experts, expected = given["hidden"].double(), given["experts"], given["shared"].double()
    for token, slot in ((given["ids"] >= 0) & (given["ids"] < 2)).nonzero():
        expert = given["ids"][token, slot]
        gate, up = (experts.gate_up[expert].double() @ hidden[token]).chunk(2)
        expected[token] += given["weights"][token, slot] * (experts.down[expert].double() @ (F.silu(gate) * up))
    torch.testing.assert_close(sk.fused_experts(**given, backend="reference").double(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("config", [None, {"BLOCK_K": 64}, {"BLOCK_K": 256, "INLINE_QUANT": True}, DOTS], ids=str)
def test_no_tile_spans_two_blocks_of_scales_or_reads_past_the_weights(config):
    """The gate is 128 * 1 * 1 + 128 * 2 * 3 + 64 * 4 * 0.5 = 1024, and so is up. NaN follows each row of weights."""

    def ones(*shape):
        padded = torch.full((*shape[:-1], shape[-1] + 192), math.nan, device=DEVICE)
        padded[..., : shape[-1]] = 1
        return padded.to(FP8)[..., : shape[-1]]

    scales = torch.tensor([[[1, 3, 0.5]]], device=DEVICE), torch.full((1, 3, 1), 2.0**-10, device=DEVICE)
    experts = sk.Experts(ones(1, 2, 320), ones(1, 320, 1), gate_up_scale=scales[0], down_scale=scales[1])
    hidden = (2 ** (torch.arange(320, device=DEVICE) // 128)).bfloat16()[None]
    weights, out = torch.ones(1, 1, device=DEVICE), torch.empty_like(hidden)
    run = OP.reference if config is None else OP["triton"]
    run(hidden, experts, weights, weights.int() - 1, None, out, **config or {})
    assert out.unique().tolist() == [1024]


@pytest.mark.parametrize("case", [SMALL | {"activation": "gpt_oss"}, SMALL | {"format": "fp8"}], ids=["gpt_oss", "fp8"])
def test_nan_stays_in_its_own_token_and_zeros_are_finite(case):
    given = make_inputs(OP, case)
    given["hidden"][0], given["hidden"][1, 5] = 0, math.nan
    out = sk.fused_experts(**given, backend="triton")
    assert (out[1].isnan().all().item(), out[[0, 2]].isfinite().all().item()) == (True, True)


def test_an_id_past_int32_is_absent():
    given = make_inputs(OP, SMALL | {"tokens": 1})
    given["ids"] = torch.tensor([[2**32, -(2**32) + 1]], device=DEVICE)
    assert not sk.fused_experts(**given, backend="triton").any()


@pytest.mark.parametrize("target", ["hidden", "shared"])
def test_chunks_and_writing_in_place_change_no_bit(target, monkeypatch):
    given = make_inputs(OP, SMALL | {"shared": True})
    expected = sk.fused_experts(**given, backend="triton")
    monkeypatch.setattr(triton_impl, "CHUNK_TOKENS", 2)
    assert sk.fused_experts(**given | {"out": given[target]}, backend="triton") is given[target]
    assert torch.equal(given[target], expected)


@pytest.mark.parametrize("config", [{}, DOTS], ids=["tiles", "dots"])
def test_offsets_are_64_bit(config):
    """The third expert and the third token start 2^31 elements in. On a CPU, untouched pages take no memory."""
    given = make_inputs(OP, SMALL | {"experts": 3, "top_k": 3})
    OP["triton"](**given | {"out": (expected := torch.empty_like(given["out"]))}, **config)
    memory, start = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=DEVICE), iter(range(0, 2**16, 2**12))

    def spread(tensor):
        # The stride itself fits in 32 bits, or Triton would widen the product whatever the kernel says.
        return memory.as_strided(tensor.shape, (2**30, *tensor.stride()[1:]), next(start)).copy_(tensor)

    experts = sk.Experts(spread(given["experts"].gate_up), spread(given["experts"].down))
    OP["triton"](**given | {"hidden": spread(given["hidden"]), "experts": experts}, **config)
    assert torch.equal(given["out"], expected)


def experts_of(**changes):
    given = {"gate_up": torch.zeros(2, 6, 8).bfloat16(), "down": torch.zeros(2, 8, 3).bfloat16()}
    if changes.pop("fp8", False):
        given = {name: tensor.to(FP8) for name, tensor in given.items()}
    return sk.Experts(**given | changes)


HIDDEN, WEIGHTS, IDS = torch.zeros(4, 8).bfloat16(), torch.ones(4, 2), torch.zeros(4, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: experts_of(activation="relu"), "activation is 'relu'"),
        (lambda: experts_of(gate_up=torch.zeros(2, 6, 8)), "gate_up is torch.float32"),
        (lambda: experts_of(gate_up=torch.zeros(2, 5, 8).bfloat16()), r"2 \* intermediate"),
        (lambda: experts_of(gate_up=torch.zeros(2, 8, 6).bfloat16().mT), "gate_up has stride 6"),
        (lambda: experts_of(down=torch.zeros(2, 3, 8).bfloat16()), r"down has shape \[2, 3, 8\] .* \[2, 8, 3\]"),
        (lambda: experts_of(down_bias=torch.zeros(2, 3)), r"down_bias has shape \[2, 3\] but must have \[2, 8\]"),
        (lambda: experts_of(down_scale=torch.ones(2, 1, 1)), "down_scale is given, but down is torch.bfloat16"),
        (lambda: experts_of(fp8=True), "gate_up_scale is needed"),
        (lambda: experts_of(fp8=True, gate_up_scale=torch.ones(2, 6, 1)), "a block is 128 x 128"),
        (lambda: sk.fused_experts(HIDDEN, (1, 2), WEIGHTS, IDS), "experts is tuple"),
        (lambda: sk.fused_experts(HIDDEN.half(), experts_of(), WEIGHTS, IDS), "hidden is torch.float16 but"),
        (lambda: sk.fused_experts(HIDDEN[:, :7], experts_of(), WEIGHTS, IDS), "hidden has 7 columns"),
        (lambda: sk.fused_experts(HIDDEN[:3], experts_of(), WEIGHTS, IDS), "ids has 4 rows but hidden has 3"),
        (lambda: sk.fused_experts(HIDDEN, experts_of(), IDS, WEIGHTS), "ids is torch.float32"),
        (lambda: sk.fused_experts(HIDDEN, experts_of(), WEIGHTS[:, :1], IDS), r"weights has shape \[4, 1\]"),
        (lambda: sk.fused_experts(HIDDEN, experts_of(), WEIGHTS, IDS, shared=HIDDEN[:1]), "shared has shape"),
        (lambda: sk.fused_experts(HIDDEN[:3], experts_of(), WEIGHTS[1:], IDS[1:], out=HIDDEN[1:]), "overlaps hidden"),
        (lambda: sk.moe_layer(HIDDEN, HIDDEN, experts_of(), 2), "router_weight has 4 experts but experts has 2"),
        (lambda: sk.moe_layer(HIDDEN, HIDDEN[:2, :7], experts_of(), 2), "router_weight has 7 columns"),
        (lambda: sk.moe_layer(HIDDEN, HIDDEN[:2], experts_of(), 3), "top_k is 3"),
    ],
)
def test_a_bad_argument_is_named(call, said):
    with pytest.raises((TypeError, ValueError), match=said):
        call()


def test_fp8_is_refused_on_a_gpu_that_lacks_it():
    given = make_inputs(OP, SMALL | {"format": "fp8"})
    with compile_only("sm_80"), pytest.raises(ValueError, match="needs sm_89 or later, but the GPU is sm_80"):
        sk.fused_experts(**given)


@pytest.mark.parametrize(("arch", "stages"), [("sm_90", 4), ("sm_80", 3), ("sm_89", 2)])
def test_a_pipeline_is_cut_to_fit_in_shared_memory(arch, stages):
    """A stage is 48 KiB, and these GPUs give a program 227, 163 and 99."""
    with compile_only(arch):
        assert fitted(Product(768, 2048, 128, 128, 64, stages=6, gated=True), HIDDEN).stages == stages


def test_the_layer_is_its_parts_and_runs_a_shared_expert_as_one_more_slot():
    given = make_inputs(OP, SMALL | {"experts": 4, "tokens": 2})
    hidden, experts, post = given["hidden"], given["experts"], sk.PostProcess(shared_experts=1, shared_weight=0.5)
    router_weight = torch.randn(3, 40, device=DEVICE).bfloat16()
    weights, ids, _ = sk.topk_route(hidden.float() @ router_weight.float().T, 2, scoring="sigmoid", post=post)
    got = sk.moe_layer(hidden, router_weight, experts, 2, scoring="sigmoid", post=post, backend="triton")
    torch.testing.assert_close(got, sk.fused_experts(hidden, experts, weights, ids, backend="triton"))


def test_a_rank_runs_its_share_of_the_layer_through_a_local_map_and_not_by_its_number():
    given = make_inputs(OP, SMALL | {"experts": 4, "tokens": 9})
    hidden, whole, router_weight = given["hidden"], given["experts"], torch.randn(4, 40, device=DEVICE).bfloat16()
    total = 0
    for rank, ids in enumerate(([0, 1, -1, -1], [-1, -1, 0, 1])):
        own = sk.Experts(whole.gate_up.chunk(2)[rank], whole.down.chunk(2)[rank])
        post = sk.PostProcess(to_physical=torch.tensor(ids, device=DEVICE))
        total += sk.moe_layer(hidden, router_weight, own, 2, post=post).float()
        with pytest.raises(ValueError, match="4 experts but experts has 2"):
            sk.moe_layer(hidden, router_weight, own, 2, post=sk.PostProcess(4, ep_rank=rank, ep_size=2))
    torch.testing.assert_close(total, sk.moe_layer(hidden, router_weight, whole, 2).float(), rtol=0.02, atol=0.02)


def test_experts_that_are_built_in_a_compiled_function_serve_every_batch_size():
    def step(hidden, router_weight, gate_up, down):
        return sk.moe_layer(hidden, router_weight, sk.Experts(gate_up, down, activation="gelu"), 2)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        given = make_inputs(LAYER, {"tokens": tokens, "model": "mixtral", "hidden": 40, "intermediate": 24})
        arguments = given["hidden"], given["router_weight"], given["experts"].gate_up, given["experts"].down
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*arguments), step(*arguments))


def test_the_torch_peer_is_right():
    given = make_inputs(OP, SMALL | {"routing": "invalid", "shared": True})
    OP["torch eager"](**given)
    torch.testing.assert_close(given["out"], sk.fused_experts(**given | {"out": None}), rtol=0.02, atol=0.02)


def test_a_model_sets_the_intermediate_size():
    cases = cases_of(OP, [], {"model": "mixtral"})
    assert {(case["experts"], case["hidden"], case["intermediate"]) for case in cases} == {(8, 4096, 14336)}


def test_a_table_may_ask_for_any_number_of_stages(tables):
    (tables / OP.name).mkdir(parents=True)
    text = '{"format": "kernel-workbench/tuned-table", "version": 1, "op": "fused_experts", "arch": "sm_90", '
    text += '"entries": [{"case": {}, "backend": "triton", "config": {"UP_STAGES": 3, "DOWN_STAGES": 0}}]}'
    (tables / OP.name / "sm_90.json").write_text(text)
    with compile_only("sm_90"), pytest.raises(ValueError, match="DOWN_STAGES is 0 but must be at least 1"):
        sk.fused_experts(**make_inputs(OP, SMALL))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["16-bit", "fp8"])
def test_weights_past_2_to_the_31_elements_are_read_in_place(format):
    given = make_inputs(OP, {"tokens": 4, "format": format, "experts": 80, "hidden": 7168, "intermediate": 2048})
    experts = given["experts"]
    assert experts.gate_up[:76].numel() > 2**31
    given["ids"] = given["ids"] % 4 + 76
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sk.fused_experts(**given)
    assert torch.cuda.max_memory_allocated() - before < experts.down[0].nbytes
    last = {name: value[76:].clone() for name, value in vars(experts).items() if isinstance(value, torch.Tensor)}
    alone = given | {"experts": dataclasses.replace(experts, **last), "ids": given["ids"] - 76}
    assert_out_is_right(alone)  # `out` holds the result from all 80 experts


@pytest.mark.gpu
def test_a_batch_of_several_chunks_needs_the_memory_of_one():
    peaks = []
    for tokens in (triton_impl.CHUNK_TOKENS, 2 * triton_impl.CHUNK_TOKENS + 1):
        given = make_inputs(OP, {"tokens": tokens, "experts": 16, "hidden": 256, "intermediate": 128})
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        sk.fused_experts(**given)
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert_out_is_right(given)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["16-bit", "fp8", "int4", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 40, 1500])
def test_a_graph_of_the_layer_follows_new_tokens_and_gives_the_eager_bits(tokens, format):
    given = make_inputs(LAYER, {"tokens": tokens, "format": format, "hidden": 512, "intermediate": 256})
    for _ in range(3):  # the third call comes from the launch cache
        LAYER["auto"](**given)
    graph, _ = capture(lambda: LAYER["auto"](**given))
    given["hidden"].normal_()
    graph.replay()
    replayed = given["out"].clone()
    LAYER["auto"](**given | {"out": (eager := torch.empty_like(replayed))})
    assert torch.equal(replayed, eager)

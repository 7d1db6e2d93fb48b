import json

import pytest
import torch
from safetensors.torch import save_file

import serving_kernels as sk
import workbench as wb
from serving_kernels import runtime
from workbench.commands._tensors import with_tensors
from workbench.declaring import device, exact_fingerprint, make_inputs, specification_of, timed_source
from workbench.recorded_calls import declared_case


def derived(op, tensors, **narrow):
    return with_tensors([wb.ops[op] if isinstance(op, str) else op], tensors, narrow)[0]


def shown(op):
    return [{name: value for name, value in case.items() if name != "recorded"} for case in op.cases]


@pytest.fixture(scope="module")
def experts(moe):
    model, generate = moe
    with wb.record_calls(type(model.model.layers[0].mlp.experts)) as calls:
        tokens = generate()
    assert torch.equal(tokens, generate())
    return calls


@pytest.fixture(scope="module")
def routing(experts):
    return experts.map(lambda top_k_index: {"ids": top_k_index.int(), "num_experts": 8})


def test_generate_gives_a_case_for_prefill_and_one_for_decoding(experts, routing):
    assert repr(experts).startswith("8 calls of Qwen3MoeExperts: 2 signatures, 8 samples kept")
    assert routing.count == 8
    op = derived("align_blocks", routing, block_size=[4, 16])
    sizes = [(tokens, size) for tokens in (2, 10) for size in (4, 16)]
    fixed = {"experts": 8, "top_k": 2, "dtype": torch.int32}
    assert shown(op) == [{"tokens": tokens, "block_size": size} | fixed for tokens, size in sizes]
    assert all(impl.op is op for impl in op)
    assert list(op.impls) == list(wb.ops["align_blocks"].impls)
    recorded = [call["ids"].tolist() for call in routing if len(call["ids"]) == 2]
    assert len(recorded) > 1
    assert [make_inputs(op, op.cases[0], seed)["ids"].tolist() for seed in range(len(recorded))] == recorded


def test_a_sweep_on_real_routing_exports_the_real_shapes(routing, tmp_path, tables):
    real = [call["ids"].tolist() for call in routing]

    def timer(run, config):
        assert run.keywords["ids"].tolist() in real
        return 1.0 if config["TILE"] == 64 else 2.0

    routing.save(path := tmp_path / "routing.safetensors")
    options = {"timer": timer, "PROGRAMS": 32, "num_warps": 4, "block_size": 4, "tokens": 10, "thorough": False}
    impl = wb.ops["align_blocks"]["triton"]
    sweep = wb.sweep(impl, tensors=routing, **options)
    (entry,) = json.loads(sweep.export().read_text())["entries"]
    assert (entry["case"], entry["config"]["TILE"]) == ({"experts": 8, "top_k": 2, "tokens": 16}, 64)
    assert (sweep.reused, wb.sweep(impl, tensors=path, **options).reused) == (0, len(sweep.trials))


def test_hashes_follow_the_content(routing, tmp_path):
    routing.save(tmp_path / "same.safetensors")
    other = routing.map(lambda ids, num_experts: {"ids": 7 - ids, "num_experts": num_experts})
    ops = [derived("align_blocks", each) for each in (routing, tmp_path / "same.safetensors", other)]
    for key in (lambda op: timed_source(op["triton"]), lambda op: exact_fingerprint(*specification_of(op))):
        assert key(ops[0]) == key(ops[1]) != key(ops[2])
    assert ops[0].cases == ops[1].cases != ops[2].cases


def test_missing_arguments_come_from_the_case(routing):
    op = derived("permute", routing, hidden=24, tokens=10)
    assert shown(op) == [{"tokens": 10, "hidden": 24, "experts": 8, "top_k": 2, "dtype": torch.bfloat16}]
    assert make_inputs(op, op.cases[0])["hidden"].shape == (10, 24)


def test_a_routers_results_feed_topk_route(moe):
    model, generate = moe
    with wb.record_calls(model.model.layers[0].mlp.gate, results=True, samples=1) as calls:
        generate()
    logits = calls.map(lambda result: {"logits": result[0]})
    impl = wb.ops["topk_route"]["triton"]
    report = wb.check(impl, tensors=logits, model=model.config.to_dict(), thorough=False)
    cases = [(outcome.case["tokens"], outcome.case["model"], outcome.status) for outcome in report.outcomes]
    assert cases == [(tokens, "mixtral", "passed") for tokens in (2, 10)]  # the preset with this routing rule
    with pytest.raises(ValueError, match=r"logits is float32\[2, 8\], but topk_route has float32\[2, 256\].*model="):
        wb.check(impl, tensors=logits)


@pytest.mark.parametrize(
    ("function", "narrow", "message"),
    [
        (None, {}, r"does not take hidden_states.*top_k_index=int64\[2, 2\].*takes \(ids=int32"),
        (lambda top_k_index: {"ids": top_k_index[None]}, {}, r"int64\[1, 2, 2\], but align_blocks has int64"),
        (lambda top_k_weights: {"ids": top_k_weights}, {}, r"float32\[2, 2\], but align_blocks has int32"),
        (lambda top_k_index: {"ids": top_k_index}, {"tokens": 3}, "no recorded call has tokens=3.*tokens=2; tokens=10"),
        (lambda top_k_index: {"ids": top_k_index, "num_experts": object()}, {}, "cannot be recorded"),
        (lambda ids: {"ids": ids}, {}, "takes ids, but the calls have: hidden_states, top_k_index"),
        (lambda result: {}, {}, "results=True"),
        (lambda top_k_index: top_k_index, {}, "returned Tensor but must return a dict"),
        (lambda: None, {}, "returned None for every call"),
    ],
)
def test_a_mismatch_names_both_sides(experts, function, narrow, message):
    with pytest.raises((TypeError, ValueError), match=message):
        derived("align_blocks", experts.map(function) if function else experts, **narrow)


@pytest.mark.parametrize("name", sorted(wb.ops))
def test_a_public_call_feeds_its_built_in_op(name):
    op = wb.ops[name]
    case = next(case for case in op.checks if case.get("tokens", case.get("rows")))
    inputs = make_inputs(op, case)
    with wb.record_calls(f"serving_kernels.{name.replace('fused_reduce', 'sum_reduce')}") as calls:
        for _ in range(3):  # the launch cache takes over at the third call
            op["auto"].function(**make_inputs(op, case))
    assert calls.count == 3
    real = derived(op, calls)
    assert op.table_case(**make_inputs(real, real.cases[0])) == op.table_case(**inputs)
    batch = "tokens" if "tokens" in case else "rows"
    assert real.cases[0][batch] == case[batch]
    assert wb.check(op["auto"], tensors=calls, thorough=False, isolate=False).passed


@pytest.mark.parametrize(("field", "post"), [("to_physical", "map+mask"), ("load", "map+mask+count")])
def test_a_recorded_router_names_its_model_and_the_nearest_post_processing(field, post):
    with device(), wb.record_calls("serving_kernels.topk_route") as calls:
        sk.topk_route(torch.randn(3, 64), 4, post=sk.PostProcess(**{field: torch.arange(64).int()}))
    expected = {"tokens": 3, "model": "top4of64-softmax-renorm", "post": post, "dtype": torch.float32}
    assert shown(derived("topk_route", calls)) == [expected]
    with pytest.raises(ValueError, match="ran topk_route, not permute"):
        derived("permute", calls)


def test_trace_assembly_and_tuner_take_calls(routing):
    impl, options = wb.ops["align_blocks"]["triton"], {"tensors": routing, "block_size": 4}
    assert "tokens=2, experts=8, top_k=2, block_size=4" in wb.trace(impl, sample=1, **options).notes[0]
    assert wb.assembly(impl, tokens=10, **options).case["tokens"] == 10
    with pytest.raises(ValueError, match="no recorded call has sample=99"):
        wb.trace(impl, sample=99, **options)
    tuner = wb.tuner(impl, peers=False, **options).wait(120)
    assert [value for _, value in tuner.controls["tokens"].options] == [2, 10]
    assert (tuner.reading.error, tuner.reading.case["experts"], bool(tuner.reading.report)) == ("", 8, True)


def row_sum_op(**more):
    def inputs(tokens, **_):
        return {"x": torch.randn(tokens, 16), "out": torch.empty(tokens)}

    @wb.op(inputs=inputs, writes=["out"], cases=wb.grid(tokens=[3], **more))
    def row_sum(x, out):
        out.copy_(x.sum(1))

    row_sum.impl(lambda x, out: out.copy_(x.clamp(max=100).sum(1)), name="clamped")
    return row_sum


def test_check_tries_every_sample_with_its_strides():
    layer, x = torch.nn.Identity(), torch.randn(16, 5).T
    with wb.record_calls(layer) as calls:
        layer(x), layer(x.contiguous()), layer(x * 1000)
    calls = calls.map(lambda input: {"x": input})
    op = derived(row_sum_op(), calls)
    assert shown(op) == [{"tokens": 5, "x_stride0": 1}, {"tokens": 5, "x_stride0": 16}]
    assert make_inputs(op, op.cases[0])["x"].stride() == (1, 5)
    assert declared_case(op, op.cases[0]) == declared_case(row_sum_op(), op.cases[0]) == {"tokens": 5}
    with pytest.raises(wb.Mismatch) as wrong:
        wb.check(row_sum_op(), tensors=calls, isolate=False)
    assert (wrong.value.case["x_stride0"], wrong.value.case["sample"]) == (1, 1)


def test_overlapping_arguments_reach_the_op_overlapping():
    layer, buffer = torch.nn.Identity(), torch.randn(8, 16, device=device())
    with wb.record_calls(layer) as calls:
        layer(buffer)
    calls = calls.map(lambda input: {"x": input, "out": input[:, 3], "bits": input.view(torch.int16)})
    mine = wb.adopt(function := lambda x, out, bits: x + out[:, None], function, calls)
    inputs = make_inputs(mine.op, mine.op.cases[0])
    assert [inputs[name].data_ptr() - inputs["x"].data_ptr() for name in ("out", "bits")] == [12, 0]
    assert torch.equal(inputs["bits"], buffer.view(torch.int16))


def test_a_plain_file_and_a_parameter_named_tensors(tmp_path):
    save_file({"x": (x := torch.randn(7, 40))}, tmp_path / "plain.safetensors")
    op = derived(row_sum_op(), tmp_path / "plain.safetensors")
    inputs = make_inputs(op, op.cases[0])
    assert (inputs["x"].tolist(), inputs["out"].shape, shown(op)) == (x.tolist(), (7,), [{"tokens": 7}])

    targets, narrow = [row_sum_op(tensors=[1, 2])], {}
    assert with_tensors(targets, None, narrow) is with_tensors(targets, 2, narrow) is targets
    assert narrow == {"tensors": 2}
    with pytest.raises(TypeError, match="tensors is int but must be recorded calls"):
        derived(row_sum_op(), 2)


def test_adopting_a_released_launcher_and_recording_its_kernel():
    from fla.modules.norm import l2norm

    def reference(rows, eps):
        return rows * torch.rsqrt(rows.square().sum(-1, keepdim=True) + eps)

    inputs = [torch.randn(shape, device=device()) for shape in [(3, 40), (9, 40), (2, 6, 40)]]
    with (
        wb.record_calls("fla.modules.norm.l2norm.l2norm_fwd") as calls,
        wb.record_calls(l2norm.l2norm_fwd_kernel) as launches,
        runtime.interpret(),
    ):
        for x in inputs:
            torch.testing.assert_close(l2norm.l2norm_fwd(x, eps=1e-3)[0], reference(x, 1e-3))
    assert [(launch["T"], launch["D"]) for launch in launches] == [(3, 40), (9, 40), (12, 40)]
    mine = wb.adopt(l2norm.l2norm_fwd, reference, calls)
    assert shown(mine.op) == [{"batch": 3}, {"batch": 9}, {"batch": 2}]
    assert "BT" in mine.space
    assert [outcome.status for outcome in wb.check(mine, thorough=False).outcomes] == ["passed"] * 3


def test_adopt_adds_keywords_to_every_call():
    def scaled(x, weight, activation):
        return activation(x * weight)

    layer, weight = torch.nn.Identity(), torch.randn(4)
    with wb.record_calls(layer) as calls:
        layer(torch.randn(4, 4)), layer(torch.randn(6, 4))
    mine = wb.adopt(scaled, scaled, calls, weight=weight, activation=torch.relu, flops=lambda x, **_: x.numel())
    inputs = make_inputs(mine.op, mine.op.cases[1])
    assert (inputs["weight"].tolist(), inputs["activation"], mine.op.flops(**inputs)) == (
        weight.tolist(),
        torch.relu,
        24,
    )
    assert wb.check(mine, batch=6, isolate=False).passed


@pytest.mark.gpu
def test_bench_times_the_recorded_cases(routing):
    bench = wb.bench(wb.ops["align_blocks"]["cuda"], tensors=routing, peers=False, rounds=5)
    assert sorted({timing.case["tokens"] for timing in bench.timings}) == [2, 10]

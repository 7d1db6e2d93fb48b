import copy
import json
import pickle

import pytest
import torch

import serving_kernels as sk
import workbench as wb
from tests.support import ROW_SUM
from workbench import commands
from workbench.cli._options import selections
from workbench.declaring import label
from workbench.model_shapes import Router, cases_of, name_of, router_named

MINE = {
    "model_type": "deepseek_v3",
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "topk_group": 2,
    "hidden_size": 24,
}
MINE_NAMED = "top4of64-sigmoid-bias-groups2of8-renorm-scale2.5"


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MINE))
    return tmp_path / "config.json"


def shapes(op, names, **wanted):
    cases = cases_of(wb.ops[op] if isinstance(op, str) else op, [], wanted)
    return list(dict.fromkeys(tuple(case[name] for name in names.split()) for case in cases))


def test_every_preset_routes():
    for model in wb.models.values():
        routing = sk.topk_route(torch.randn(1, model.experts), **model.rule._asdict())
        assert routing.ids.shape == (1, model.rule.top_k)
    with pytest.raises(TypeError):
        wb.models["mine"] = wb.models["mixtral"]


def test_a_model_is_a_tuple_of_six_and_keeps_its_other_fields():
    model = wb.models["deepseek-v3"]
    experts, biased, rule, shared, hidden, vocab = model
    assert model == type(model)(experts, biased, rule, shared, hidden, vocab) == type(model)._make(model)
    assert hash(model) == hash((256, True, rule, 1, 7168, 129280))
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model._replace(hidden=8)):
        assert (other.intermediate, other.activation, other.quantization) == (2048, "silu", ("fp8", "fp8", (128, 128)))
    assert model._replace(intermediate=256).intermediate == 256
    with pytest.raises(AttributeError, match="read-only"):
        model.intermediate = 256
    with pytest.raises(ValueError, match="no field inner"):
        model._replace(inner=256)


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_the_language_model_may_be_under_any_usual_key(key):
    assert wb.read_model({"model_type": "internvl_chat", key: MINE}) == wb.read_model(MINE)


def test_the_forms_of_checkpoints_with_their_own_code():
    hunyuan = {"num_experts": 64, "moe_topk": [8] * 32, "intermediate_size": 3072, "n_group": None}
    model = wb.read_model({"model_type": "hunyuan_v1_moe", **hunyuan})
    assert (model.experts, model.rule.top_k, model.intermediate, model.shared_experts) == (64, 8, 3072, 1)
    m1 = {"num_local_experts": 32, "hidden_size": 6144, "intermediate_size": 9216, "shared_intermediate_size": 0}
    assert repr(wb.read_model({"model_type": "minimax_m1", **m1})) == repr(
        wb.read_model({"model_type": "minimax", **m1})
    )
    granite = {"model_type": "granitemoehybrid", "num_local_experts": 72, "layers_block_type": ["mamba", "attention"]}
    assert wb.read_model(granite).experts == 72


def test_names_in_stored_results_stay():
    names = ["deepseek-v3", "deepseek-v2", "deepseek-v4-flash", "kimi-k2", "mixtral", "qwen3", "qwen3-next"]
    cases = cases_of(wb.ops["topk_route"], [], {"model": names, "tokens": 1, "post": "none"})
    assert list(map(label, cases)) == [
        label(wb.ops["topk_route"].cases[0] | {"model": name, "tokens": 1}) for name in names
    ]
    assert shapes("topk_route", "model", model=["deepseek-r1", "Qwen3-235B-A22B"]) == [("deepseek-v3",), ("qwen3",)]


@pytest.mark.parametrize(
    "change", [{"scale": 1e-5}, {"scale": -2.0}, {"scale": 1e20, "softcap": 30.0}, {"renormalize": False, "scale": 1.0}]
)
def test_a_description_reads_back(change):
    router = Router(64, True, wb.models["deepseek-v3"].rule._replace(**change))
    assert router_named(name_of(router)) == router


@pytest.mark.parametrize(
    ("preset", "text"),
    [
        ("deepseek-v3", '"model_type": "deepseek_v3", "scoring_func": "sigmoid", "topk_method": "noaux_tc"'),
        (
            "deepseek-v2-lite",
            '"model_type": "deepseek_v2", "hidden_size": 2048, "num_experts_per_tok": 6, "n_group": 8,'
            '"moe_intermediate_size": 1408',
        ),
        ("deepseek-v4-flash", '"model_type": "deepseek_v4", "topk_method": "noaux_tc", "n_group": 8, "topk_group": 8'),
        ("glm-4.5-air", '"model_type": "glm4_moe", "n_group": 4, "topk_group": 4'),
        ("glm-5", '"model_type": "glm_moe_dsa"'),
        ("gpt-oss-120b", '"model_type": "gpt_oss"'),
        ("llama-4-maverick", '"model_type": "llama4", "text_config": {"num_local_experts": 128}'),
        ("minimax-m2", '"model_type": "minimax_m2", "scoring_func": "sigmoid", "use_routing_bias": true'),
        ("minimax-m3", '"model_type": "minimax_m3_vl", "text_config": {"model_type": "minimax_m2"}'),
        ("mixtral", '"model_type": "mixtral"'),
        ("qwen3", '"model_type": "qwen3_moe", "norm_topk_prob": true'),
        ("qwen3-next", '"model_type": "qwen3_next"'),
        (
            "kimi-k2",
            '"model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1, "topk_group": 1,'
            '"routed_scaling_factor": 2.827, "vocab_size": 163840',
        ),
        (
            "kimi-k3",
            '"model_type": "kimi_k3", "text_config": {"model_type": "kimi_linear", "num_experts": 896,'
            '"num_experts_per_token": 16, "num_shared_experts": 2, "routed_scaling_factor": 1.0,'
            '"hidden_size": 7168, "routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072,'
            '"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}',
        ),
        (
            "nemotron-3-ultra",
            '"model_type": "nemotron_h", "n_routed_experts": 512, "num_experts_per_tok": 22, "n_groups": 8,'
            '"routed_scaling_factor": 5, "hidden_size": 8192, "moe_latent_size": 2048, "hybrid_override_pattern": "ME",'
            '"moe_intermediate_size": 5120',
        ),
    ],
)
def test_a_config_gives_its_preset(preset, text):
    config = json.loads(f"{{{text}}}")
    assert repr(wb.read_model(config)) == repr(wb.models[preset]._replace(quantization=None))
    assert shapes("topk_route", "model", model=config) == [(preset,)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(config_file, encoding):
    text = json.dumps(MINE | {"num_experts_per_tok": 4.0, "_name_or_path": "模型"}, indent=1, ensure_ascii=False)
    config_file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert repr(wb.read_model(config_file)) == repr(wb.read_model(str(config_file.parent))) == repr(wb.read_model(MINE))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "it is not JSON"),
        ("[]", "it holds a list"),
        ({}, "model_type is missing"),
        ({"model_type": "llama"}, "model_type is 'llama'.* dense"),
        ({"model_type": "phimoe"}, "model_type is 'phimoe', which uses SparseMixer.* topk_route cannot express"),
        ({"model_type": "qwen9_moe"}, "model_type is 'qwen9_moe', whose routing rule is not known.* qwen3_moe"),
        ({"model_type": "novel", "ffn": {"moe_k": 2}}, "model_type is 'novel', whose routing rule is not known"),
        ({"model_type": "novel", "llm_config": {"num_experts": 8}}, "llm_config.model_type is missing, and 'novel'"),
        ({"model_type": "gemma4", "text_config": {}}, "text_config.enable_moe_block is not true.* dense"),
        ({"model_type": "jamba", "num_experts": 1}, "num_experts is 1, so the model is dense"),
        ({"model_type": "dots1"}, "n_routed_experts is missing"),
        ({"model_type": "longcat_flash"}, "zero_expert_num is 256, so the router also chooses"),
        ({"model_type": "mistral4", "n_group": 4}, "n_group is 4, and this router ranks groups by their two best"),
        ({"model_type": "hunyuan_v1_moe", "num_experts": 8, "moe_topk": [2, 4]}, "moe_topk differs between layers"),
        ({"model_type": "dbrx", "ffn_config": {"moe_normalize_expert_weights": 2}}, "ffn_config.moe_normalize.* is 2"),
        ({"model_type": "afmoe", "score_func": "softmax"}, "score_func is 'softmax' but afmoe ignores"),
        (MINE | {"per_layer_config": {"3": {"num_experts_per_tok": 2}}}, "per_layer_config sets num_experts_per_tok"),
        (MINE | {"moe_intermediate_size": 0}, "moe_intermediate_size is 0"),
        (MINE | {"hidden_act": 3}, "hidden_act is 3 but must be the name of an activation"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "text_config.model_type is 'llama'"),
        ({"model_type": "llama4"}, "text_config is None"),
        ({"model_type": "llama4", "text_config": {"moe_layers": []}}, "text_config.moe_layers .* dense"),
        ({"model_type": "qwen3_moe", "num_experts": 0}, "num_experts is 0, so the model is dense"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*-"}, "hybrid_override_pattern .* dense"),
        (MINE | {"first_k_dense_replace": 3, "num_hidden_layers": 3}, "first_k_dense_replace .* dense"),
        (MINE | {"n_routed_experts": 2048}, "n_routed_experts is 2048 but must be 1 to 1024"),
        (MINE | {"num_experts_per_tok": 17}, "num_experts_per_tok is 17 but must be 1 to 16"),
        (MINE | {"num_experts_per_tok": 33, "topk_group": 8}, "num_experts_per_tok is 33 but must be 1 to 32"),
        (MINE | {"num_experts_per_tok": 4.5}, "num_experts_per_tok is float"),
        (MINE | {"num_experts_per_tok": "4"}, "num_experts_per_tok is str"),
        (MINE | {"n_group": 7}, "n_group is 7, which does not divide 64"),
        (MINE | {"topk_group": 9}, "topk_group is 9"),
        (MINE | {"norm_topk_prob": "false"}, "norm_topk_prob is 'false'"),
        (MINE | {"routed_scaling_factor": float("nan")}, "routed_scaling_factor is nan"),
        (MINE | {"num_local_experts": 32}, "num_local_experts is 32 but n_routed_experts is 64"),
        (MINE | {"scoring_func": "softmax"}, "scoring_func is 'softmax' but deepseek_v3 ignores that field"),
        (MINE | {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        (MINE | {"model_type": "deepseek_v2", "topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        (MINE | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}, "n_group is missing"),
        (MINE | {"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob is True"),
        ({"model_type": "deepseek_v2"}, "num_experts_per_tok is missing"),
        ({"model_type": "deepseek_v4", "scoring_func": "relu"}, "scoring_func is 'relu'"),
        ({"model_type": "mixtral", "n_group": 4, "topk_group": 2}, "n_group is 4 but mixtral ignores"),
    ],
)
def test_a_refusal_names_the_file_and_the_field(config_file, config, message):
    config_file.write_text(config if isinstance(config, str) else json.dumps(config))
    with pytest.raises(ValueError, match=f"config.json: {message}"):
        wb.read_model(config_file)


@pytest.mark.parametrize("verb", [wb.check, wb.bench, wb.sweep])
@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        ("deepsek-r1", ValueError, "model is 'deepsek-r1'.* Close matches: deepseek-r1"),
        ("openai/gpt-oss", ValueError, "Close matches: gpt-oss-120b\\."),
        ("no/such/config.json", ValueError, "no/such/config.json: it cannot be read"),
        ("top9of8-softmax", ValueError, "top_k is 9"),
        ([], ValueError, "model has no values"),
        (3, TypeError, "model is int"),
    ],
)
def test_a_bad_model_is_named(verb, model, error, message):
    with pytest.raises(error, match=message):
        verb(wb.ops["sum_reduce"], model=model)


def test_models_are_not_crossed_and_a_keyword_wins():
    both = ["mixtral", "kimi-k3"]
    assert shapes("sum_reduce", "top_k hidden", model=both) == [(2, 4096), (16, 3584)]
    assert shapes("topk_postprocess", "experts top_k", model=both) == [(8, 2), (896, 16)]
    assert shapes("apply_bitmask", "vocab", model=both) == [(32000,), (163840,)]
    assert shapes("sum_reduce", "top_k hidden", hidden=[8, 9], model=both) == [(2, 8), (16, 8), (2, 9), (16, 9)]


def test_an_edge_case_does_not_replace_a_models_cases():
    op = wb.op(inputs=lambda tokens=4, top_k=8: {}, checks=[{"tokens": 0, "top_k": 2}], name="mine")(lambda: None)
    assert cases_of(op, op.checks, {"model": "mixtral"}) == wb.grid(tokens=[4, 0], top_k=2)


def test_an_op_keeps_its_own_model_parameter():
    op = wb.op(inputs=lambda model="small", hidden=8: {}, name="mine")(lambda: None)
    values = ["large", "deepseek-r1", None]
    assert shapes(op, "model hidden", model=values) == [(value, 8) for value in values]


def test_an_op_that_a_model_does_not_shape_says_so():
    op = wb.op(inputs=lambda size=8: {}, name="mine")(lambda: None)
    with pytest.raises(ValueError, match="model sets none of the parameters of mine: size"):
        cases_of(op, [], {"model": "mixtral"})


def test_check_shows_the_model_and_not_its_path(config_file):
    report = wb.check(wb.ops["topk_route"]["triton"], model=config_file, tokens=2, post="none", thorough=False)
    assert {outcome.case["model"] for outcome in report.outcomes} == {MINE_NAMED}
    assert "passed" in {outcome.status for outcome in report.outcomes}


def test_a_sweep_follows_its_config_and_its_table_outlives_it(config_file, tmp_path, cache):
    # An op of its own, so that the sweep has no kernels to compile.
    route = wb.ops["topk_route"]
    op = wb.op(inputs=route.inputs, cases=[{"tokens": 2}], table_case=route.table_case, name="mine")(route.reference)

    @op.impl(unused=[1])
    def plain(logits, bias, rule, post, *, unused=1):
        return sk.topk_route(logits, bias=bias, backend="reference", **rule._asdict())

    def timer(run, config):
        return 1.0

    options = {"model": config_file, "timer": timer, "thorough": False, "store": tmp_path / "store.jsonl"}
    table = wb.sweep(plain, **options).export(tmp_path / "table.json")
    config_file.write_text(json.dumps(MINE | {"num_experts_per_tok": 5}))
    assert {trial.case["model"] for trial in wb.sweep(plain, **options).trials} == {MINE_NAMED.replace("top4", "top5")}

    config_file.unlink()
    assert MINE_NAMED in table.read_text()
    assert str(tmp_path) not in table.read_text()
    audit = wb.audit(op, table)
    assert (audit.entries, audit.findings) == (1, [])


@pytest.mark.parametrize("verb", ["check", "bench", "sweep"])
def test_commands_pass_their_models_on(workbench, monkeypatch, config_file, verb):
    def stop(*targets, model, **options):
        raise ValueError(f"got {model}")

    monkeypatch.setattr(commands, verb, stop)
    code, said = workbench(verb, "sum_reduce", "--model", "mixtral", "--model", config_file)
    assert (code, said) == (2, f"error: got {['mixtral', str(config_file)]}\n")
    code, said = workbench(verb, "--model", "mixtrall")
    assert (code, "Close matches: mixtral" in said) == (2, True)


def test_the_check_command_shapes_a_users_op(workbench, config_file, tmp_path):
    one_block = ROW_SUM.replace("hidden=96", "hidden=16").replace("triton.cdiv(x.shape[2], BLOCK)", "1")
    (tmp_path / "my_ops.py").write_text(one_block.replace("BLOCK=64", "BLOCK=16"))
    assert workbench("check", "--file", tmp_path / "my_ops.py")[0] == 0
    code, said = workbench("check", "--file", tmp_path / "my_ops.py", "--model", config_file.parent)
    assert (code, "hidden=24" in said) == (1, True)


def test_unnamed_ops_that_a_model_does_not_shape_are_passed_over():
    assert {op.name for op, _, _ in selections(None, None, None, None, ["mixtral"])} >= {"topk_route", "apply_bitmask"}
    assert "apply_bitmask" not in [op.name for op, _, _ in selections(None, None, None, None, [MINE_NAMED])]
    with pytest.raises(ValueError, match="sets none of the parameters of apply_bitmask"):
        selections(["apply_bitmask"], None, None, None, [MINE_NAMED])

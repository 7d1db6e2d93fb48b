import copy
import json

import pytest
import torch
import transformers

import serving_kernels as sk
import workbench as wb
from tests.support import ROW_SUM
from tests.transformers_routers import assert_routes_as, moe_block, their_routing
from workbench import commands
from workbench.cli._options import selections
from workbench.declaring import label
from workbench.model_shapes import Router, cases_of, name_of, router_named
from workbench.model_shapes._types import MODEL_TYPES, SPELLINGS, TEXT_TYPES

BLOCKS = {
    "deepseek_v2": "DeepseekV2Moe",
    "deepseek_v3": "DeepseekV3MoE",
    "deepseek_v32": "DeepseekV32MoE",
    "deepseek_v4": "DeepseekV4SparseMoeBlock",
    "glm4_moe": "Glm4MoeMoE",
    "glm4_moe_lite": "Glm4MoeLiteMoE",
    "glm4v_moe_text": "Glm4vMoeTextMoE",
    "glm_moe_dsa": "GlmMoeDsaMoE",
    "gpt_oss": "GptOssMLP",
    "kimi_linear": "KimiLinearMoE",
    "llama4_text": "Llama4TextMoe",
    "minimax_m2": "MiniMaxM2SparseMoeBlock",
    "minimax_m3_vl_text": "MiniMaxM3VLSparseMoeBlock",
    "mixtral": "MixtralSparseMoeBlock",
    "nemotron_h": "NemotronHMoE",
    "olmoe": "OlmoeSparseMoeBlock",
    "qwen2_moe": "Qwen2MoeSparseMoeBlock",
    "qwen3_5_moe_text": "Qwen3_5MoeSparseMoeBlock",
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "qwen3_next": "Qwen3NextSparseMoeBlock",
    "qwen3_vl_moe_text": "Qwen3VLMoeTextSparseMoeBlock",
}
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


def their_config(model_type, **fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))


def test_every_preset_routes():
    for model in wb.models.values():
        routing = sk.topk_route(torch.randn(1, model.experts), **model.rule._asdict())
        assert routing.ids.shape == (1, model.rule.top_k)
    with pytest.raises(TypeError):
        wb.models["mine"] = wb.models["mixtral"]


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


def test_every_model_type_is_held_to_transformers():
    assert MODEL_TYPES.keys() - BLOCKS.keys() == {"kimi_k2"}


def altered_fields(model_type, spelling):
    """A value other than the default for each setting that the type reads, under its first or last spelling."""
    keys, defaults = MODEL_TYPES[model_type]
    values = {"experts": 24, "top_k": 3, "scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 1.75, "shared": 3}
    values |= {"method": "group_limited_greedy", "renormalize": not defaults["renormalize"], "vocab": 300000}
    read = {setting: [key for key in SPELLINGS[setting] if key in keys] for setting in values}
    return {spellings[spelling]: values[setting] for setting, spellings in read.items() if spellings}


@pytest.mark.parametrize("spelling", [None, 0, -1], ids=["defaults", "altered", "other spellings"])
@pytest.mark.parametrize("model_type", BLOCKS)
def test_a_config_routes_as_its_real_router(model_type, spelling):
    fields = {} if spelling is None else altered_fields(model_type, spelling)
    if model_type == "deepseek_v2":
        fields.setdefault("num_experts_per_tok", 6)
    config, model = their_config(model_type, **fields), wb.read_model({"model_type": model_type, **fields})
    assert wb.read_model(config.to_dict()) == model
    assert (model.hidden, model.vocab) == (config.hidden_size, config.vocab_size)

    block = moe_block(config, BLOCKS[model_type])
    logits, bias, theirs = their_routing(block, tokens=8)
    assert (logits.shape[1], bias is not None) == (model.experts, model.biased)
    assert_routes_as(sk.topk_route(logits, bias=bias, **model.rule._asdict()), theirs)
    has_shared = any("shared_expert" in name for name, _ in block.named_children())
    assert model.shared_experts == getattr(config, "n_shared_experts", has_shared)


@pytest.mark.parametrize("model_type", [*TEXT_TYPES, "kimi_k25"])
def test_a_multimodal_config_is_read_from_its_text_config(model_type):
    fields = {"text_config": {"num_experts_per_tok": 3}}
    theirs, model = their_config(model_type, **fields), wb.read_model({"model_type": model_type, **fields})
    assert model == wb.read_model(theirs.to_dict()) == wb.read_model(theirs.text_config.to_dict())
    assert model.rule.top_k == 3


@pytest.mark.parametrize(
    ("preset", "text"),
    [
        ("deepseek-v3", '"model_type": "deepseek_v3", "scoring_func": "sigmoid", "topk_method": "noaux_tc"'),
        (
            "deepseek-v2-lite",
            '"model_type": "deepseek_v2", "hidden_size": 2048, "num_experts_per_tok": 6, "n_group": 8',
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
            '"hidden_size": 7168, "routed_expert_hidden_size": 3584}',
        ),
        (
            "nemotron-3-ultra",
            '"model_type": "nemotron_h", "n_routed_experts": 512, "num_experts_per_tok": 22, "n_groups": 8,'
            '"routed_scaling_factor": 5, "hidden_size": 8192, "moe_latent_size": 2048, "hybrid_override_pattern": "ME"',
        ),
    ],
)
def test_a_config_gives_its_preset(preset, text):
    config = json.loads(f"{{{text}}}")
    assert wb.read_model(config) == wb.models[preset]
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
        ({"model_type": "phimoe", "num_local_experts": 16}, "model_type is 'phimoe', whose routing rule is not known"),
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

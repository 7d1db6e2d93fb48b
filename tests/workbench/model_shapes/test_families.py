"""Every MoE family of the installed transformers is read as its own modules behave, or refused for its true reason."""

import contextlib
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

import serving_kernels as sk
import workbench as wb
from tests.support import ROOT
from tests.transformers_routers import assert_routes_as, full_block, moe_block, routed_part, their_config, their_routing
from workbench.model_shapes._types import (
    ALIASES,
    DEFAULT_TEXT_TYPES,
    FLAT_TYPES,
    MODEL_TYPES,
    REFUSED_TYPES,
    SPELLINGS,
    TEXT_TYPES,
)

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
# The release that the tables describe. Another may have families that we do not know, other defaults, or other keys.
IS_DESCRIBED = RELEASE == (5, 27)
FOLDERS = Path(transformers.__file__).parent / "models"
READ = [model_type for model_type in MODEL_TYPES if model_type not in ALIASES]
WRAPPERS = TEXT_TYPES | DEFAULT_TEXT_TYPES
# What the defaults lack to be a model that we read, or to allow another activation.
NEEDED = {
    "cohere2_moe": {"shared_expert_combination_strategy": "sum"},
    "deepseek_ocr2_text": {"num_experts_per_tok": 6},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 2},
    "gemma4_text": {"enable_moe_block": True},
    "longcat_flash": {"zero_expert_num": 0},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 768},
    "qwen4_exp_text": {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": {"output_gate_type": "sigmoid"},
}


def has_experts(fields):
    return any(
        re.search("^[a-z_]*(num|n_routed)_(local_)?experts$", str(key)) or (type(value) is dict and has_experts(value))
        for key, value in fields.items()
    )


@functools.cache
def installed_families():
    """The default config of each registered type that counts experts at any depth. Our tables play no part in this."""
    sources = {path.parent.name: path.read_text("utf-8") for path in FOLDERS.glob("*/configuration_*.py")}
    direct = {folder for folder, source in sources.items() if "_experts" in source}
    mentions = re.compile(f'_experts|"({"|".join(direct)})"')
    families = {}
    for model_type in CONFIG_MAPPING_NAMES:
        if mentions.search(sources.get(model_type_to_module_name(model_type), "")):
            with contextlib.suppress(AttributeError, ValueError):  # a few have no defaults
                families[model_type] = transformers.CONFIG_MAPPING[model_type]().to_dict()
    return {model_type: fields for model_type, fields in families.items() if has_experts(fields)}


def completed(fields):
    inner = {key: completed(value) for key, value in fields.items() if isinstance(value, dict)}
    return fields | inner | NEEDED.get(fields.get("model_type"), {})


def test_the_search_finds_every_folder_with_a_module_of_experts():
    pattern = re.compile(r"^class \w+(Experts|MoE|SparseMoeBlock)\(nn\.Module", re.MULTILINE)
    folders = {path.parent.name for path in FOLDERS.glob("*/modeling_*.py") if pattern.search(path.read_text("utf-8"))}
    assert len(folders) > 30
    assert folders <= set(map(model_type_to_module_name, installed_families()))


def test_every_installed_family_is_read_or_refused_for_its_reason():
    wrong = {}
    for model_type, fields in installed_families().items():
        try:
            wb.read_model(completed(fields))
            outcome = "read"
        except ValueError as error:
            outcome = str(error)
        inner = model_type
        if not IS_DESCRIBED and inner not in {*WRAPPERS, *MODEL_TYPES, *REFUSED_TYPES}:
            inner = (fields.get("text_config") or {}).get("model_type")  # a new wrapper may hold a known model
        while inner in WRAPPERS:
            inner = WRAPPERS[inner]
        if inner in REFUSED_TYPES:
            right = REFUSED_TYPES[inner] in outcome
        elif inner in MODEL_TYPES:
            right = outcome == "read" or not (IS_DESCRIBED or "dense" in outcome)
        else:
            right = not IS_DESCRIBED and "not known" in outcome and "dense" not in outcome
        if not right:
            wrong[model_type] = outcome
    assert wrong == {}


def test_a_family_under_a_new_name_is_unknown():
    def renamed(fields):
        inner = {key: renamed(value) for key, value in fields.items() if isinstance(value, dict)}
        return fields | inner | ({"model_type": "novel"} if "model_type" in fields else {})

    for fields in installed_families().values():
        with pytest.raises(ValueError, match="model_type is 'novel', whose routing rule is not known"):
            wb.read_model(renamed(fields))


def test_the_manual_lists_every_type():
    listed = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/models.md").read_text("utf-8")))
    inner = {model_type for outer, model_type in WRAPPERS.items() if model_type == f"{outer}_text"}
    assert {*MODEL_TYPES, *REFUSED_TYPES, *WRAPPERS} - inner - listed == set()


def altered_fields(model_type, spelling):
    """A value other than the default for each setting that the type reads, under its first or last spelling."""
    keys, defaults = MODEL_TYPES[model_type]
    values = {"experts": 24, "top_k": 3, "scoring": "sigmoid", "groups": 4, "scale": 1.75, "shared": 3, "softcap": 1.5}
    values |= {"method": "group_limited_greedy", "renormalize": not defaults["renormalize"], "vocab": 300000}
    values |= {"top_groups": 4 if defaults["groups_by_two_best"] else 2, "biased": False, "norm_order": None}
    values |= {"intermediate": [40, 8] if defaults["sized_by_modality"] else 40, "shared_size": 12}
    values |= {"activation": "gelu" if spelling else "gelu_pytorch_tanh", "limit": 2.5, "alpha": 1.25}
    if model_type != "kimi_linear":  # its caps are Kimi-K3's, which transformers lacks
        values |= {"gate_cap": 3.0, "up_cap": 5.0}
    fields = {"shared_experts_intermediate_size": 40} if model_type == "dots3_note_text" else {}
    for setting, value in values.items():
        if read := [key for key in SPELLINGS[setting] if key in keys]:
            *path, key = read[spelling].split(".")
            functools.reduce(lambda inner, name: inner.setdefault(name, {}), path, fields)[key] = value
    return fields


@pytest.fixture(params=[None, 0, -1], ids=["defaults", "altered", "other spellings"])
def config_and_model(request, model_type):
    fields = NEEDED.get(model_type, {}) | ({} if request.param is None else altered_fields(model_type, request.param))
    if model_type == "dots1" and request.param:
        del fields["n_routed_experts"]  # it has just been given under its other name
    if not IS_DESCRIBED and request.param is not None:
        pytest.skip("the keys that each type reads are those of another release")
    if RELEASE < (5, 27) and model_type.startswith(("aria", "dbrx", "granite", "longcat")):
        pytest.skip("earlier releases build this block in a way that the helpers cannot probe")
    config = their_config(model_type, **fields)
    model = wb.read_model(config.to_dict())
    if IS_DESCRIBED:
        assert repr(wb.read_model({"model_type": model_type, **fields})) == repr(model)
    return config, model


def expert_weights(block):
    weights = routed_part(block).state_dict()
    pattern = r"experts\.(mlp\.)?(\w+_proj|[wv][12])|(in|out)put_linear\.weight"
    return {name: tensor for name, tensor in weights.items() if re.fullmatch(pattern, name)}


@torch.no_grad()
def their_activation(config, pairs):
    """Apply a real expert, whose weights only pass each row's two values to the activation and its result on."""
    block = routed_part(moe_block(config, hidden=2, intermediate=1))
    for tensor in block.state_dict().values():
        tensor.zero_()
    for name, tensor in expert_weights(block).items():
        pattern = [1, 0, 0, 1] if "gate_up" in name or "input" in name else [0, 1] if "v1" in name else [1, 0]
        tensor.view(-1, len(pattern)).copy_(torch.tensor(pattern))
    if config.model_type == "jetmoe":  # its experts are all alike now, and their weights sum to 1
        return block(pairs[None])[0, :, 0]
    if config.model_type == "llama4_text":
        return block.experts(pairs.repeat(config.num_local_experts, 1))[: len(pairs), 0]
    block.experts._apply_post_expert_norm = lambda rows, ids: rows
    return block.experts(pairs, torch.zeros(len(pairs), 1).long(), torch.ones(len(pairs), 1)).reshape(-1, 2)[:, 0]


def named_activation(name, gate, up):
    """What the manual says that each name means."""
    constants = {key: float(value) for key, value in re.findall(r"(\w+)=([\d.]+)", name)}
    name = name.partition("(")[0]
    if name == "situ":
        gate_cap, up_cap = constants["gate_cap"], constants["up_cap"]
        return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up_cap * (up / up_cap).tanh()
    if name.startswith(("gpt_oss", "clamped_")):
        limit = constants.get("limit", 7)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if name == "gpt_oss":
        return gate * (constants.get("alpha", 1.702) * gate).sigmoid() * (up + 1)
    plain = {"silu": F.silu(gate), "gelu": F.gelu(gate), "gelu_tanh": F.gelu(gate, approximate="tanh")}
    value = (plain | {"relu2": gate.relu() ** 2})[name.removeprefix("clamped_").removeprefix("ungated_")]
    return value if name.startswith("ungated_") else value * up


@pytest.mark.parametrize("model_type", READ)
def test_a_config_is_read_as_its_real_block_behaves(config_and_model):
    config, model = config_and_model
    block = moe_block(config)
    logits, bias, theirs = their_routing(block, tokens=16)
    assert (logits.shape[1], bias is not None) == (model.experts, model.biased)
    assert_routes_as(sk.topk_route(logits, bias=bias, **model.rule._asdict()), theirs)

    with torch.device("meta"):
        block = full_block(config)
    matrices = 2 if model.activation.startswith("ungated_") else 3
    weights = sum(tensor.numel() for tensor in expert_weights(block).values())
    assert weights == model.experts * matrices * model.hidden * model.intermediate
    assert (model.hidden, model.vocab) == (config.hidden_size, config.vocab_size)
    if not config.model_type.startswith("granite"):  # its shared expert is outside the block
        shared = sum(tensor.numel() for name, tensor in block.named_parameters() if name.startswith("shared_"))
        # The config either counts shared experts of the routed ones' size, or has a single one of any size.
        assert shared * model.experts == model.shared_experts * weights or (shared and model.shared_experts == 1)

    pairs = torch.cartesian_prod(torch.linspace(-12, 12, 25), torch.tensor([-30.0, -1.0, 2.0, 30.0]))
    expected = named_activation(model.activation, *pairs.T)
    torch.testing.assert_close(their_activation(config, pairs), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("size", [0, 64])
@pytest.mark.parametrize("model_type", ["granitemoeshared", "granitemoe_swa", "granitemoehybrid"])
def test_granite_has_a_shared_expert_if_it_has_a_size(model_type, size):
    config = their_config(model_type, shared_intermediate_size=size, num_hidden_layers=1)
    with torch.device("meta"):
        layer = transformers.AutoModel.from_config(config).layers[0]
    has_shared = any(tensor.numel() for name, tensor in layer.named_parameters() if name.startswith("shared_"))
    assert wb.read_model(config.to_dict()).shared_experts == has_shared == bool(size)


@pytest.mark.parametrize(
    ("model_type", "key"), [("step3p5", "swiglu_limits"), ("bailing_hybrid", "expert_swiglu_limit_list")]
)
def test_a_clamp_in_some_layers_is_part_of_the_name(model_type, key):
    layers = their_config(model_type).num_hidden_layers
    for limit, name, value in [(0.0, "silu", 400), (7.0, "silu_clamped_by_layer", 49)]:
        config = their_config(model_type, **{key: [0.0] * 3 + [limit] * (layers - 3)})
        assert wb.read_model(config.to_dict()).activation == name
        assert their_activation(config, torch.tensor([[20.0, 20.0]])).item() == pytest.approx(value)


def test_phimoes_weights_are_those_of_no_rule():
    """Its two best logits are far apart, yet each gets weight 1. Any rule would weigh them by their scores."""
    their_config("phimoe")
    sparsemixer = importlib.import_module("transformers.models.phimoe.modeling_phimoe").sparsemixer
    assert sparsemixer(torch.tensor([[1.0, 3.0, -2.0]]), 0.01, False)[0].tolist() == [[1, 1]]


@pytest.mark.parametrize("model_type", [outer for outer, inner in WRAPPERS.items() if inner in MODEL_TYPES])
def test_a_multimodal_config_is_read_from_its_text_config(model_type):
    text = {"num_experts_per_tok": 3} if model_type != "aria" else {"model_type": "aria_text", "moe_topk": 3}
    theirs, model = (
        their_config(model_type, text_config=text),
        wb.read_model({"model_type": model_type, "text_config": text}),
    )
    assert repr(wb.read_model(theirs.to_dict())) == repr(wb.read_model(theirs.text_config.to_dict()))
    assert repr(model) == repr(wb.read_model(theirs.to_dict())) or not IS_DESCRIBED
    assert model.rule.top_k == 3


@pytest.mark.parametrize("model_type", sorted(FLAT_TYPES))
def test_some_multimodal_configs_may_be_flat(model_type):
    theirs = their_config(model_type, num_experts_per_tok=3).text_config.to_dict()
    assert wb.read_model({"model_type": model_type, "num_experts_per_tok": 3}) == wb.read_model(theirs)
    assert theirs["num_experts_per_tok"] == 3

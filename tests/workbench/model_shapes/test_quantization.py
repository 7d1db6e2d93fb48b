import pytest
import transformers

import workbench as wb

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}


def read(quantization, **fields):
    return wb.read_model({"model_type": "mixtral", "quantization_config": quantization, **fields}).quantization


def compressed(*schemes, **fields):
    groups = {f"group_{n}": {"targets": [target], "weights": weights} for n, (target, weights) in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **fields}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, None),
        (BLOCK_FP8, ("fp8", "fp8", (128, 128))),
        (transformers.FineGrainedFP8Config(weight_block_size=(64, 128)).to_dict(), ("fp8", "fp8", (64, 128))),
        ({"quant_method": "fp8", "activation_scheme": "static"}, ("fp8", "fp8", None)),
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, ("mxfp4", "fp4", (1, 32))),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, ("gptq", "int8", (1, -1))),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, ("awq", "int4", (1, 64))),
        ({"quant_method": "AWQ"}, ("awq", "int4", (1, 128))),
        (transformers.Mxfp4Config().to_dict(), ("mxfp4", "fp4", (1, 32))),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ("modelopt", "fp4", (1, 16))),
        ({"quant_method": "gptq", "group_size": None}, ("gptq", None, None)),
        ({"quant_method": "gptq", "bits": 4.0, "group_size": 64.0}, ("gptq", "int4", (1, 64))),
        (BLOCK_FP8 | {"weight_block_size": [128.0, 128.0]}, ("fp8", "fp8", (128, 128))),
        ({"quant_method": "bitsandbytes"}, ("bitsandbytes", None, None)),
        ({"bits": 4, "group_size": 64}, ("unknown", None, None)),
        (BLOCK_FP8 | {"modules_to_not_convert": ["model.layers.*.mlp.experts"]}, None),
        (BLOCK_FP8 | {"modules_to_not_convert": ["model.layers.0.mlp.experts"]}, ("fp8", "fp8", (128, 128))),
        (compressed(("Linear", INT4), ignore=["re:.*experts.*"]), None),
    ],
)
def test_a_method_is_read(config, expected):
    assert read(config) == expected


@pytest.mark.parametrize(
    ("config", "dtype", "block"),
    [
        (compressed(("Linear", INT4), ignore=["lm_head", "re:.*shared_experts.*"]), "int4", (1, 32)),
        (compressed(("Linear", INT4 | {"type": "float"})), "fp4", (1, 32)),
        (compressed(("Linear", FP8 | {"strategy": "channel", "group_size": None})), "fp8", (1, -1)),
        (compressed(("Linear", FP8 | {"strategy": "tensor"})), "fp8", (-1, -1)),
        (compressed(("Linear", FP8 | {"strategy": "block", "block_structure": [128, 64]})), "fp8", (128, 64)),
        (compressed(("Linear", FP8 | {"strategy": "block", "block_structure": "128x64"})), "fp8", (128, 64)),
        (compressed(("Linear", FP8), ("re:.*mlp.experts.*", INT4), ("re:.*shared_experts.*", FP8)), "int4", (1, 32)),
        (compressed(("re:.*experts.*gate_proj", FP8), ("re:.*experts.*down_proj", INT4)), None, None),
    ],
)
def test_compressed_tensors_gives_the_scheme_of_the_routed_experts(config, dtype, block):
    assert read(config) == ("compressed-tensors", dtype, block)


def test_it_may_be_inside_or_outside_the_language_model():
    text, outer = {"model_type": "mixtral"}, {"model_type": "llava", "quantization_config": BLOCK_FP8}
    assert wb.read_model(outer | {"text_config": text}).quantization.method == "fp8"
    text["quantization_config"] = {"quant_method": "awq"}
    assert wb.read_model(outer | {"text_config": text}).quantization.method == "awq"
    assert read(BLOCK_FP8, expert_dtype="fp4").method == "mxfp4"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("fp8", "quantization_config is 'fp8' but must be a JSON object"),
        (BLOCK_FP8 | {"weight_block_size": [128]}, r"weight_block_size is \[128\] but must be two sizes"),
        (BLOCK_FP8 | {"weight_block_size": [128, 0]}, "weight_block_size is 0"),
        ({"quant_method": "gptq", "bits": "4"}, "bits is str"),
        ({"quant_method": "awq", "group_size": "128"}, "group_size is str"),
        (compressed(("Linear", "int4")), "weights is 'int4'"),
    ],
)
def test_a_bad_field_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        read(config)

"""4-bit experts. A checkpoint here is random words, and another project's dequantiser says what they mean."""

import dataclasses
import importlib
import re
import subprocess

import pytest
import torch
import triton
import triton.language as tl
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GptOssConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import serving_kernels as sk
import workbench as wb
from serving_kernels.moe.experts import table_case
from serving_kernels.moe.experts._packed_kernels import load_packed
from serving_kernels.moe.experts._packed_layout import unpack_matrix
from serving_kernels.moe.experts.product_kernels import Product, matrix_of
from serving_kernels.runtime import compile_only, interpret
from serving_kernels.runtime.dispatch._call_signature import describe
from serving_kernels.runtime.target import capability
from tests.support import DEVICE
from workbench.checking import Expectation
from workbench.declaring import MarkedAllocations, make_inputs, meta_inputs

OP = wb.ops["fused_experts"]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL = {"tokens": 2, "experts": 2, "top_k": 2, "hidden": 64, "intermediate": 32, "format": "int4", "group_size": 32}
CT = "compressed-tensors"


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def stored(format, rows, depth, group=32, dtype=FP16, zeros=True):
    """One matrix of a checkpoint."""
    groups = depth // group
    if format == "mxfp4":
        scales = torch.randint(119, 124, (rows, groups), dtype=torch.uint8)
        return {"blocks": torch.randint(256, (rows, groups, 16), dtype=torch.uint8), "scales": scales}
    scales = (torch.randn(groups, rows) / 50).to(dtype)
    if format == CT:
        tensors = {"weight_packed": words(rows, depth // 8), "weight_scale": scales.T.contiguous()}
        tensors["weight_shape"] = torch.tensor([rows, depth])
        return tensors | ({"weight_zero_point": words(rows // 8, groups)} if zeros else {})
    tensors = {"scales": scales} | ({"qzeros": words(groups, rows // 8)} if zeros else {})
    if format == "awq":
        return tensors | {"qweight": words(depth, rows // 8)}
    return tensors | {"qweight": words(depth // 8, rows), "g_idx": torch.arange(depth, dtype=torch.int32) // group}


def checkpoint(format, hidden=64, intermediate=32, count=2, **options):
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    return {name: [stored(format, *shape, **options) for _ in range(count)] for name, shape in shapes.items()}


def theirs(format, tensors):
    """The matrix [rows, depth] in fp32. compressed-tensors has no GPTQ, but v2 is the transpose of its own format."""
    if format == "mxfp4":
        return convert_moe_packed_tensors(tensors["blocks"][None], tensors["scales"][None], dtype=FP32)[0].T.cpu()
    if format == "awq":
        converter = AutoAWQConverter(zero_point="qzeros" in tensors)
        tensors = {key[2:]: t for key, t in converter.process({f"m.{k}": t for k, t in tensors.items()}).items()}
    elif format == "gptq":
        names = {"weight_packed": "qweight", "weight_scale": "scales", "weight_zero_point": "qzeros"}
        shape = torch.tensor([tensors["scales"].shape[1], len(tensors["g_idx"])])
        tensors = {name: tensors[key].T.contiguous() for name, key in names.items()} | {"weight_shape": shape}
    scales, is_symmetric = tensors["weight_scale"].float(), "weight_zero_point" not in tensors
    group = int(tensors["weight_shape"][1]) // scales.shape[1]
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=4, symmetric=is_symmetric, group_size=group)
    )
    return PackedQuantizationCompressor.decompress(tensors | {"weight_scale": scales}, scheme)["weight"]


def from_packed(format, matrices, **options):
    version = {"checkpoint_format": "gptq_v2"} if format == "gptq" else {}
    return sk.Experts.from_packed(format, **matrices, **version | {"device": DEVICE} | options)


def dequantized(experts, name, expert=0):
    fields = (getattr(experts, name + suffix) for suffix in ("", "_scale", "_zero"))
    return unpack_matrix(*(t if t is None else t[expert] for t in fields), experts.packing, experts.group_size).cpu()


@triton.jit
def _store_tiles(matrix, out, DTYPE: tl.constexpr, P: tl.constexpr):
    rows, step = tl.arange(0, P.block_n), tl.program_id(0)
    terms = step * P.block_k + tl.arange(0, P.block_k)[None, :]
    tl.store(out + rows[:, None] * P.depth + terms, load_packed(matrix, 0, rows, step, DTYPE, P), terms < P.depth)


def loaded(experts, dtype, block_k):
    """The first expert's down matrix, as the Triton kernels load it."""
    rows, depth = experts.hidden_size, experts.intermediate_size
    product = Product(
        rows, depth, 16, rows, block_k, 1, group_size=experts.group_size, packing=experts.packing,
        zero_points=experts.down_zero is not None, row_words=depth // 8, capability=capability(DEVICE),
    )  # fmt: skip
    out = torch.empty(rows, depth, dtype=dtype, device=DEVICE)
    matrix = matrix_of(experts.down, experts.down_scale, zeros=experts.down_zero)
    with interpret():
        _store_tiles[(triton.cdiv(depth, block_k),)](matrix, out, tl.float16 if dtype == FP16 else tl.bfloat16, product)
    return out.cpu()


@pytest.mark.parametrize(
    ("format", "group", "scale_dtype", "zeros", "block_k"),
    [
        ("gptq", 128, FP16, True, 64),
        ("gptq", 32, BF16, True, 256),
        ("awq", 64, FP16, True, 128),
        ("awq", 128, FP16, False, 128),
        (CT, 32, BF16, False, 32),
        (CT, 64, FP32, True, 256),
        (CT, 128, BF16, True, 256),
        ("mxfp4", 32, None, False, 64),
        ("mxfp4", 32, None, False, 256),
    ],
)
def test_every_code_at_extreme_scales_is_what_another_dequantiser_gives(format, group, scale_dtype, zeros, block_k):
    # Nine groups need a second word of zero points, and end in the middle of a long step.
    matrices = checkpoint(format, 128, 9 * group, count=1, group=group, dtype=scale_dtype, zeros=zeros)
    down = matrices["down"][0]
    scales = down["weight_scale" if format == CT else "scales"].view(-1)
    if format == "mxfp4":
        scales.copy_(torch.arange(len(scales)) % 255)
    else:  # each extreme meets thousands of random codes and a dozen or more zero points
        limits = torch.finfo(scale_dtype)
        extremes = torch.tensor([0, limits.tiny * limits.eps, limits.tiny, 1 + limits.eps, limits.max / 16, limits.max])
        scales[:1008] = torch.cat([extremes, -extremes]).repeat(84)
    experts, expected = from_packed(format, matrices), theirs(format, down)
    assert torch.equal(dequantized(experts, "down"), expected)
    both = torch.cat([theirs(format, matrices[name][0]) for name in ("gate", "up")])
    assert torch.equal(dequantized(experts, "gate_up"), both)
    for dtype in (BF16, FP16):
        assert torch.equal(loaded(experts, dtype, block_k), expected.to(dtype))


def test_gptq_v1_stores_each_zero_point_minus_one_even_where_that_borrows():
    matrices = checkpoint("gptq")
    matrices["down"][0]["qzeros"][0, 0] = 0x12345F00
    expected = from_packed("gptq", matrices)
    for tensors in (each for listed in matrices.values() for each in listed):
        tensors["qzeros"] -= 0x11111111
    got = sk.Experts.from_packed("gptq", **matrices, device=DEVICE)
    assert torch.equal(got.down_zero, expected.down_zero)
    assert torch.equal(got.gate_up_zero, expected.gate_up_zero)


@pytest.mark.parametrize(("version", "module"), [("gptq", "qlinear_torch_zp"), ("gptq_v2", "qlinear_torch")])
def test_gptq_is_what_autoround_gives(version, module):
    """AutoRound is too heavy a dependency for every run. It does not carry from a v1 zero point of 15."""
    pytest.importorskip("auto_round")
    matrices = checkpoint("gptq", 128, 128, count=1, group=64, dtype=FP32)
    down = matrices["down"][0]
    down["qzeros"] &= -1 if version == "gptq_v2" else ~(down["qzeros"] >> 3 & 0x11111111)
    linear = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear(4, 64, 128, 128, bias=False)
    linear.qweight, linear.qzeros, linear.scales = down["qweight"], down["qzeros"], down["scales"]
    experts = from_packed("gptq", matrices, checkpoint_format=version)
    assert torch.equal(dequantized(experts, "down"), linear(torch.eye(128)).T)


def symmetric_gptq(word):
    matrices = checkpoint("gptq")
    for tensors in (each for listed in matrices.values() for each in listed):
        tensors["qzeros"].fill_(word)
    return matrices


def test_a_symmetric_gptq_checkpoint_keeps_no_zero_points_and_shows_its_version():
    v1, v2 = symmetric_gptq(0x77777777), symmetric_gptq(0x88888888 - 2**32)
    experts = from_packed("gptq", v2)
    assert (experts.down_zero, experts.gate_up_zero, sk.Experts.from_packed("gptq", **v1).down_zero) == (None,) * 3
    assert torch.equal(dequantized(experts, "down", 1), theirs("gptq", v2["down"][1]))
    with pytest.raises(ValueError, match="needs checkpoint_format='gptq_v2'"):
        sk.Experts.from_packed("gptq", **v2)
    with pytest.raises(ValueError, match="needs checkpoint_format='gptq'"):
        from_packed("gptq", v1)


def routed(tokens, width, dtype):
    ids = torch.tensor([[1, 0], [0, 1]], device=DEVICE).repeat(tokens, 1)[:tokens]
    return torch.randn(tokens, width, device=DEVICE).to(dtype), torch.rand(tokens, 2, device=DEVICE), ids


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_layer_is_the_16_bit_one_with_the_dequantised_weights(backend):
    matrices = checkpoint("awq")
    gate, up, down = (torch.stack([theirs("awq", t) for t in each]).to(DEVICE, BF16) for each in matrices.values())
    hidden, router_weight = torch.randn(2, 2, 64, device=DEVICE).bfloat16()
    got = sk.moe_layer(hidden, router_weight, from_packed("awq", matrices), 2, backend=backend)
    expected = sk.moe_layer(hidden, router_weight, sk.Experts(torch.cat([gate, up], 1), down), 2, backend="reference")
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.01 * expected.abs().max().item())


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_gpt_oss_layer_matches_transformers(backend):
    config = GptOssConfig(hidden_size=96, intermediate_size=32, num_local_experts=2)
    config._experts_implementation = "eager"
    module, matrices = GptOssExperts(config).requires_grad_(False), {}
    for name, rows, depth in (("gate_up", 64, 96), ("down", 96, 32)):
        each = [stored("mxfp4", rows, depth) for _ in range(2)]
        blocks, scales = (torch.stack([tensors[key] for tensors in each]) for key in ("blocks", "scales"))
        matrices[name] = {"blocks": blocks, "scales": scales + 2, "bias": torch.randn(2, rows).bfloat16()}
        getattr(module, f"{name}_proj").copy_(convert_moe_packed_tensors(blocks, scales + 2))
        getattr(module, f"{name}_proj_bias").copy_(matrices[name]["bias"])
    hidden, weights, ids = routed(3, 96, BF16)
    expected = module.to(DEVICE)(hidden.float(), ids, weights)
    got = sk.fused_experts(hidden, from_packed("mxfp4", matrices), weights, ids, backend=backend)
    assert (got - expected).abs().max() < 0.01 * expected.abs().max()


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ({"hidden": 128, "intermediate": 128, "group_size": 128, "tokens": 1}, {"SPLIT_K": 2, "DOWN_N": 256}),
        ({"hidden": 160, "zero_points": True, "dtype": FP16}, {"TALL": False, "BLOCK_K": 128, "DOWN_N": 128}),
        ({"format": "mxfp4", "dtype": FP16}, {"SORT": False, "BLOCK_K": 16}),
    ],
    ids=["splits inside a group", "weights on the right", "a step shorter than a run"],
)
def test_each_way_through_the_kernels(case, config):
    given = make_inputs(OP, SMALL | case)
    with MarkedAllocations():
        OP["triton"](**given, **config)
    Expectation(OP, given).verify({"out": given["out"]})


def tensors_of(experts):
    return {name: value for name, value in vars(experts).items() if isinstance(value, torch.Tensor)}


def test_weights_keep_their_size_and_an_expert_moves_with_its_slice_of_each_tensor():
    matrices = checkpoint("awq", 256, 256)
    experts = from_packed("awq", matrices)
    size = sum(tensor.nbytes for listed in matrices.values() for each in listed for tensor in each.values())
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors_of(experts).values()) == size
    swapped = dataclasses.replace(experts, **{name: tensor.flip(0) for name, tensor in tensors_of(experts).items()})
    hidden, weights, ids = routed(2, 256, FP16)
    expected = sk.fused_experts(hidden, experts, weights, ids)
    assert torch.equal(sk.fused_experts(hidden, swapped, weights, 1 - ids), expected)
    assert OP.nbytes(hidden=hidden, experts=experts, ids=ids, shared=None) == size + 2 * hidden.nbytes
    assert OP.flops(experts=experts, ids=ids) == 4 * 6 * 256 * 256
    assert table_case(hidden, experts, weights, ids, None, hidden)["format"] == "int4"


def test_repacking_allocates_little_besides_its_result():
    matrices = checkpoint("gptq", 256, 256, count=16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        experts = from_packed("gptq", matrices, device="cpu")
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert 1 <= held.max() / sum(tensor.nbytes for tensor in tensors_of(experts).values()) < 1.25


def test_torch_compile_passes_the_packed_fields():
    given = make_inputs(OP, SMALL | {"zero_points": True}) | {"out": None}
    torch.compiler.reset()
    compiled = torch.compile(lambda given: sk.fused_experts(**given), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(given), sk.fused_experts(**given))


def test_the_launch_cache_can_hold_a_call(monkeypatch):
    """It needs a key for every field, and a launcher that does nothing but allocate and launch."""
    given = meta_inputs(OP, SMALL | {"zero_points": True, "tokens": 1})
    assert describe(tuple(given.values()), containers=(1,)) is not None
    monkeypatch.setattr("serving_kernels.runtime.triton.compile_launch", lambda *args: None)
    done = set()

    class Work(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            done.update([] if func.is_view else [func.name()])
            return func(*args, **kwargs)

    with compile_only(), Work():
        sk.fused_experts(**given)
    assert done == {"aten::new_empty"}


def changed(format, name="up", **tensors):
    """A checkpoint in which the second expert's matrix has these tensors, and lacks those that are None."""
    matrices = checkpoint(format)
    matrices[name][1] = {key: value for key, value in (matrices[name][1] | tensors).items() if value is not None}
    return matrices


@pytest.mark.parametrize(
    ("format", "matrices", "said"),
    [
        ("nf4", lambda: checkpoint("awq"), "format is 'nf4' but must be 'gptq' or"),
        ("gptq", lambda: changed("gptq", g_idx=torch.arange(64) % 2), r"up\[1\]\['g_idx'\] reorders .*desc_act"),
        (CT, lambda: changed(CT, weight_g_idx=torch.arange(64) % 2), "weight_g_idx'. reorders"),
        ("gptq", lambda: changed("gptq", qweight=words(16, 32)), "is 8 bits .* only 4"),
        ("gptq", lambda: changed("gptq", qweight=words(6, 32)), "is 3 bits"),
        ("awq", lambda: changed("awq", qweight=words(64, 8)), "is 8 bits"),
        (CT, lambda: changed(CT, weight_packed=words(32, 4)), "is 2 bits"),
        (CT, lambda: checkpoint(CT, group=16), "a group size of 16, but the group size must be 32 or 64 or 128"),
        (CT, lambda: checkpoint(CT, 256, 256, group=256), "one scale per channel"),
        (CT, lambda: changed(CT, weight_global_scale=torch.ones(1)), "weight_global_scale.*not NVFP4"),
        (CT, lambda: changed(CT, weight_packed=words(32, 32).byte()), "is torch.uint8 but .*not NVFP4 or MXFP4"),
        (CT, lambda: changed(CT, weight_shape=torch.tensor([32, 60])), r"weight_shape'\] is \[32, 60\]"),
        (CT, lambda: changed(CT, weight_zero_point=None), "same zero points, but have absent and present"),
        ("awq", lambda: changed("awq", qweight=words(32, 8)), r"must have \[64, 4\] .*not GEMV"),
        ("awq", lambda: changed("awq", qweight=stored("gptq", 32, 64)["qweight"]), r"must have \[64, 4\]"),
        ("awq", lambda: changed("awq", **stored("awq", 32, 64, group=64)), "same group size, but have 64 and 32"),
        ("awq", lambda: changed("awq", scales=torch.ones(2, 32)), "same scale dtype"),
        ("awq", lambda: changed("awq", bias=torch.ones(32)), "same gate_up bias"),
        ("awq", lambda: changed("awq", scales=[1.0]), r"up\[1\]\['scales'\] is list but must be a tensor"),
        ("gptq", lambda: changed("gptq", qzeros=None), r"up\[1\] has .* but must have .*qzeros"),
        ("mxfp4", lambda: changed("mxfp4", scales=torch.full((32, 2), 255).byte()), "holds 255, which is NaN"),
        ("mxfp4", lambda: checkpoint("mxfp4", 48), "48 outputs, but they must be a multiple of 32"),
        ("awq", lambda: checkpoint("awq") | {"up": None}, r"matrices are \['gate', 'down'\]"),
        ("awq", lambda: checkpoint("awq") | {"up": [stored("awq", 32, 64)]}, "up has 1 experts but down has 2"),
        ("awq", lambda: checkpoint("awq") | {"up": stored("awq", 32, 64)}, "up is one dict, so each tensor must start"),
        ("awq", lambda: checkpoint("awq") | {"up": words(2, 64, 4)}, "up is Tensor but must be a dict"),
        ("awq", lambda: checkpoint("awq") | {"interleaved": True}, "gate and up are given separately"),
        ("awq", lambda: checkpoint("awq") | {"checkpoint_format": "gptq"}, "must be None, since format is not"),
        ("gptq", lambda: checkpoint("gptq") | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(format, matrices, said):
    with pytest.raises((TypeError, ValueError), match=said):
        sk.Experts.from_packed(format, **matrices())


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"packing": None}, "must go through Experts.from_packed"),
        ({"packing": "int4_fp32"}, r"gate_up_scale has shape \[2, 1, 64\] but must have \[2, 2, 64\]"),
        ({"packing": "mxfp4"}, "gate_up_zero is given, but MXFP4 has no zero points"),
        ({"group_size": 64}, "must divide the sizes 64 and 32"),
        ({"down_scale": None}, "down_scale is NoneType"),
        ({"interleaved": True}, "must be False for 4-bit weights"),
    ],
)
def test_packed_fields_that_disagree_are_refused(changes, said):
    with pytest.raises((TypeError, ValueError), match=said):
        dataclasses.replace(from_packed("awq", checkpoint("awq")), **changes)


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        ({"format": "int4", "zero_points": True}, "sm_90"),
        ({"format": "mxfp4", "hidden": 2880, "intermediate": 2880}, "sm_90"),
        ({"format": "int4"}, "sm_80"),
        ({"format": "mxfp4"}, "sm_100"),
    ],
    ids=str,
)
def test_weights_are_loaded_16_bytes_at_a_time_and_on_hopper_stay_in_registers(case, arch, tmp_path):
    with compile_only(arch) as compiled:
        sk.fused_experts(**meta_inputs(OP, case | {"tokens": 1}))
    (path := tmp_path / "down.cubin").write_bytes(next(k.cubin for k in compiled if k.name == "down_product"))
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    assert "STL" not in code
    # In each of the four stages, a thread copies twice from the activations and twice from the weights.
    assert len(re.findall(r"LDGSTS\S*\.128", code)) >= 4 * 4
    if arch == "sm_90":
        before_products = code[: code.rindex("HGMMA")]
        assert re.search(r"HGMMA\S* R\d+, R\d+, gdesc", code)
        assert "STS" not in before_products.replace("LDGSTS", "")
        assert before_products.count("PRMT") < 16  # no pair is taken apart

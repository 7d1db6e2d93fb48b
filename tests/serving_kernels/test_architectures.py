"""Every kernel compiles for every supported GPU, to the code that it was designed to be."""

import re
import subprocess

import pytest
import torch
import triton

import serving_kernels as sk
import workbench as wb
from serving_kernels.runtime import compile_only
from tests.support import FLOATS
from workbench.declaring import make_inputs, meta_inputs, small_cases

TUNABLE = [impl for op in wb.ops.values() for impl in op if impl.space]
_listings = {}  # an op that calls another launches the same kernels


def sass(launch, tmp_path, arch="sm_90"):
    """The listing of each kernel that is compiled."""
    with compile_only(arch) as compiled:
        launch()
    for kernel in compiled:
        if kernel.cubin not in _listings:
            (path := tmp_path / "kernel.cubin").write_bytes(kernel.cubin)
            _listings[kernel.cubin] = subprocess.check_output(
                [triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True
            )
        yield from re.split(r"\.section\s+\.text", _listings[kernel.cubin])[1:]


def first_case(op):
    """The experts get short loops, which compile several times faster."""
    first = op.cases[0]
    return first | {"hidden": 64, "intermediate": 64} if "intermediate" in first else first


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("impl", TUNABLE, ids=repr)
def test_compiles(impl, arch):
    first = first_case(impl.op)
    dtypes = FLOATS if first["dtype"].is_floating_point else [torch.int32, torch.int64]
    cases = [first | {"dtype": dtype} for dtype in dtypes]
    edge_cases = small_cases(impl.op, impl.op.checks)
    if "intermediate" in first:  # the experts take no fp32, and are slow to compile
        cases, edge_cases = [first], edge_cases[-1:]
    cases = cases + edge_cases if arch == "sm_90" else cases[-1:]
    with compile_only(arch) as compiled:
        if (impl.op.name, arch) == ("unpack_tokens", "sm_80"):  # it takes nothing but fp8
            with pytest.raises(ValueError, match="needs sm_89 or later"):
                impl.function(**meta_inputs(impl.op, first))
            return
        for case in cases:
            impl.function(**meta_inputs(impl.op, case))
    assert len(compiled) >= max(1, len(cases) - 1)  # the empty batch launches nothing
    assert all(kernel.arch == arch and kernel.cubin.startswith(b"\x7fELF") for kernel in compiled)


@pytest.mark.parametrize("dtype", FLOATS)
def test_cuda_sum_reduce_issues_all_its_16_byte_loads_before_the_first_add(tmp_path, dtype):
    (code,) = sass(lambda: sk.sum_reduce(torch.empty(1, 8, 7168, dtype=dtype), backend="cuda"), tmp_path, "sm_80")
    loads = list(re.finditer(r"LDG\S*", code))
    assert len(loads) == 8
    assert all(".128" in load[0] for load in loads)
    assert loads[-1].start() < code.index("FADD")


@pytest.mark.parametrize("impl", TUNABLE, ids=repr)
def test_no_memory_is_touched_before_the_previous_kernel_ends(tmp_path, impl):
    listings = list(sass(lambda: impl.function(**meta_inputs(impl.op, first_case(impl.op)), PDL=True), tmp_path))
    assert listings
    for code in listings:
        # `down_dots` loads its weights ahead, which a test below shows to be safe.
        accesses = r"STG|ATOMG|REDG" if code.startswith(".down_dots") else r"LDG|STG|ATOMG|REDG"
        assert code.index("ACQBULK") < re.search(accesses, code).start()


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_odd_vocabulary_still_moves_16_bytes_at_a_time(tmp_path, backend, dtype):
    logits, mask = torch.empty(64, 50_257, dtype=dtype), torch.empty(64, 1571, dtype=torch.int32)
    masking = "".join(sass(lambda: sk.apply_bitmask(logits, mask, backend=backend), tmp_path, "sm_80"))
    assert re.search(r"STG\S*\.128", masking)
    argmax = "".join(sass(lambda: sk.masked_argmax(logits, mask, backend=backend), tmp_path, "sm_80"))
    assert re.search(r"LDG\S*\.128", argmax)


def test_batch_sizes_share_a_few_compiles():
    with compile_only("sm_80") as compiled:
        for tokens in range(1, 71):
            logits = torch.empty(tokens + 1, 8)[1:]
            routing = sk.topk_route(logits, 2)
            sk.topk_postprocess(routing.weights, routing.ids, sk.PostProcess())
            sk.apply_bitmask(logits, torch.empty(tokens, 1, dtype=torch.int32))
            sk.sum_reduce(torch.empty(tokens, 2, 8))
            sk.sum_reduce(torch.empty(tokens, 2, 8), weights=routing.weights)
            sk.align_blocks(routing.ids, 8, 4)
            sk.permute(logits, routing.ids, 8)
            sk.masked_argmax(logits, torch.empty(tokens, 1, dtype=torch.int32))
    assert len(set(compiled)) == 10  # permute and masked_argmax have two kernels each


@pytest.mark.parametrize("model", ["top8of128-sigmoid-bias-renorm", "top8of512-sigmoid-bias-renorm", "deepseek-v3"])
def test_subwarps_spill_no_registers_whatever_block_a_table_asks_for(model):
    router = wb.ops["topk_route"]["cuda"]
    (kernel,) = wb.assembly(router, model=model, post="map+mask+count", tokens=2, LANES=8, WARPS=32).kernels
    assert kernel.spill_bytes == 0


def test_the_largest_block_of_subwarps_has_room_for_the_largest_histogram():
    inputs = make_inputs(wb.ops["topk_route"], {"tokens": 2})
    place = inputs["logits"].device
    table, load = torch.arange(256, device=place), torch.zeros(2048, dtype=torch.int32, device=place)
    inputs["post"] = sk.PostProcess(physical_experts=2048, to_physical=table, load=load)
    with compile_only("sm_80") as compiled:
        wb.ops["topk_route"]["cuda"].function(**inputs, LANES=8, WARPS=32)
    assert len(compiled) == 1


def test_fp8_experts_stream_their_weights_into_wgmma(tmp_path):
    given = meta_inputs(wb.ops["fused_experts"], {"tokens": 16, "format": "fp8", "hidden": 256, "intermediate": 256})
    listings = sass(lambda: wb.ops["fused_experts"]["triton"].function(**given), tmp_path)
    products = [code for code in listings if "QGMMA" in code]
    assert [(bool(re.search(r"LDGSTS\S*\.128", code)), "STL" in code) for code in products] == [(True, False)] * 2


def test_at_one_token_only_the_second_kernel_loads_ahead_and_the_first_waits_before_it_lets_that_start(tmp_path):
    given = meta_inputs(wb.ops["fused_experts"], {"tokens": 1, "format": "fp8", "hidden": 7168, "intermediate": 256})
    first, second = sass(lambda: sk.fused_experts(**given), tmp_path)
    assert first.index("ACQBULK") < min(first.index("PREEXIT"), first.index("LDG"))
    assert second.index("LDG.E.128") < second.index("ACQBULK") < second.index("STG")
    assert "STL" not in first + second


def test_on_sm_90_a_step_waits_for_wgmma_before_the_next_one_overwrites_its_dequantised_weights(tmp_path):
    op, config = wb.ops["fused_experts"], {"BLOCK_M": 128, "JOINED": True, "UP_WARPS": 8, "DOWN_N": 128}
    given = meta_inputs(op, {"tokens": 4096, "format": "int4", "hidden": 512, "intermediate": 512})
    products = [code for code in sass(lambda: op["triton"].function(**given, **config), tmp_path) if "HGMMA" in code]
    assert len(products) == 2
    for code in products:
        end_of_step = code[code.rindex("HGMMA") :].partition("BRA")[0]
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x0" in end_of_step

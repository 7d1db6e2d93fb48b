import dataclasses
import functools
import json
import math
import shutil
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import workbench as wb
from scripts import measure_tune_moe, record_moe_sweep
from serving_kernels.runtime import NoGpuError
from workbench.builtin_ops import compare_layers
from workbench.cli import app
from workbench.engines._engines import ENGINES
from workbench.engines._layer import Layer, layer_of
from workbench.engines._routing import batch_ids, recorded_ids
from workbench.engines._tables import SIZES

QWEN = wb.models["qwen3"]
TINY = QWEN._replace(experts=4, hidden=32, intermediate=32, rule=QWEN.rule._replace(top_k=2))
DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for engine in ENGINES.values():
        for module in {*engine.modules, "sglang.srt.runtime_context"}:
            path = folder.joinpath(*module.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(__file__).with_name("fake_engine.py"), path)
        (folder / engine.modules[0].partition(".")[0] / "__init__.py").write_text("__version__ = '0.1'")
    layer, loader, _ = ENGINES["sglang"].modules
    folder.joinpath(*layer.split(".")).with_suffix(".py").write_text(f"from {loader} import fused_experts_impl")
    return folder


@pytest.fixture
def fakes(site, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the fake engines are for a machine without a GPU")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr("workbench.engines._op._require_gpu", lambda: None)


def timer_of(engine):
    """The first product is fastest with 64 columns and the second with 128. The wrong configs look faster still."""
    loader = ENGINES[engine].modules[1]

    def timer(run, _):
        run()
        up, down = sys.modules[loader].last
        distance = 2 * abs(math.log2(up["BLOCK_SIZE_N"] / 64)) + abs(math.log2(down["BLOCK_SIZE_N"] / 128))
        return 10 + distance - 5 * (up.get("num_stages") == 5)

    return timer


def tables_in(files):
    return [{int(size): config for size, config in json.loads(path.read_text()).items()} for path in files]


def test_sglang_gets_a_table_for_each_product_and_a_later_run_loses_nothing(fakes, tmp_path):
    options = {"out": tmp_path / "my tables", "tp": 2, "store": tmp_path / "store.jsonl", "timer": timer_of("sglang")}
    tuning = wb.tune_moe("sglang", TINY, tokens=5, **options)
    assert [path.name for path in tuning.files] == [f"E=4,N=16,device_name=Fake{end}.json" for end in ("", "_down")]
    up, down = tables_in(tuning.files)
    assert list(up) == list(down) == sorted([5, *SIZES])
    assert (up[5]["BLOCK_SIZE_N"], down[5]["BLOCK_SIZE_N"]) == (64, 128)
    assert up[5]["BLOCK_SIZE_M"] == down[5]["BLOCK_SIZE_M"]
    assert 5 not in (up[5]["num_stages"], down[5]["num_stages"])
    assert {trial.cause for trial in tuning.sweep.rejected} == {"wrong"}
    assert all(up[size] == down[size] == DEFAULT for size in SIZES)
    assert tuning.frame[["tokens", "before_us", "after_us", "verdict"]].values.tolist() == [[5, 14, 10, "faster"]]
    assert tuning.speedup() == pytest.approx(1.4)
    markdown = tuning.to_markdown()
    assert "| 5 | 14.00 | 14.00 | 10.00 | 1.40x | 1.40 to 1.40 | faster |" in markdown
    assert f"export SGLANG_MOE_CONFIG_DIR='{tmp_path}/my tables'\n```" in markdown

    # With no time to search, this only adds a size.
    first = [path.read_bytes() for path in tuning.files]
    later = wb.tune_moe("sglang", TINY, tokens=7, budget=1e-3, **options)
    assert [table[5] for table in tables_in(later.files)] == [up[5], down[5]]
    assert [path.with_name(f"{path.name}.1.bak").read_bytes() for path in later.files] == first
    assert f"is kept as {later.files[0].name}.1.bak" in repr(later)


def test_the_command_tunes_a_config_file_on_recorded_routing(fakes, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers", reason="transformers writes the model's config.json")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    transformers.Qwen3MoeConfig(**sizes).save_pretrained(tmp_path)
    with wb.record_calls(experts := torch.nn.Identity()) as calls:
        experts(torch.tensor([[0, 1]] * 8))
    calls.save(tmp_path / "routing.safetensors")
    monkeypatch.setattr("workbench.engines.tune_moe", functools.partial(wb.tune_moe, timer=timer_of("sglang")))
    monkeypatch.chdir(tmp_path)

    options = "--tp 2 --routing routing.safetensors --tokens 4 --budget 0.001 --store store.jsonl --out tables"
    command = f"tune-moe --engine sglang --model config.json {options}"
    printed = CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout
    assert "| 4 | 14.00 | 14.00 | 14.00 | 1.00x |" in printed
    assert "E=4, N=16, hidden=32, top_k=2, bf16, recorded routing" in printed
    assert f"export SGLANG_MOE_CONFIG_DIR={tmp_path}/tables\n" in printed
    assert [list(table) for table in tables_in(tmp_path.glob("tables/configs/*/*.json"))] == [list(SIZES)] * 2


def test_vllm_replaces_a_wrong_entry_and_keeps_the_others(fakes, tmp_path, monkeypatch):
    shipped = {1: DEFAULT | {"num_stages": 5}, 2: DEFAULT, 8192: DEFAULT | {"GROUP_SIZE_M": 2}}
    (tmp_path / "E=2,N=32,device_name=Fake.json").write_text(json.dumps(shipped))
    monkeypatch.setenv("FAKE_SHIPPED_TABLES", str(tmp_path))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path / "out"))  # which must not hide the shipped table
    options = {"tp": 2, "ep": 2, "out": tmp_path / "out", "store": tmp_path / "store.jsonl", "timer": timer_of("vllm")}

    with pytest.raises(wb.Mismatch, match="tokens=1,"):  # the entry that is not tuned would be shipped too
        wb.tune_moe("vllm", TINY, tokens=2, budget=1e-3, **options)
    assert list((tmp_path / "out").iterdir()) == []

    tuning = wb.tune_moe("vllm", TINY, tokens=1, **options)
    (table,) = tables_in(tuning.files)
    assert (table[1]["BLOCK_SIZE_N"], table[2], table[8192]) == (64, DEFAULT, shipped[8192])
    assert tuning.speedup() is None
    assert "At 1 tokens, 'before' fails: Mismatch" in repr(tuning)


def test_the_tuner_searches_locally_and_exports_the_engines_tables(fakes, tmp_path):
    layer = wb.engine_moe("sglang", TINY)
    fixed = {"GROUP_SIZE_M": 1, "down_GROUP_SIZE_M": 1, "USE_TMA": False, "down_USE_TMA": False}
    panel = wb.tuner(layer, tokens=4, timer=timer_of("sglang"), store=tmp_path / "store.jsonl", **fixed).wait()
    assert (panel.reading.error, panel.reading.config["BLOCK_SIZE_K"]) == ("", 32)
    panel.buttons["start"].click()
    assert panel.wait().sweep.search == "local"
    panel.buttons["export"].click()
    assert "name the folder for SGLang's tables" in repr(panel)
    panel._view.path.value = str(tmp_path)
    panel.buttons["export"].click()
    assert [table[4]["BLOCK_SIZE_N"] for table in tables_in(sorted(tmp_path.rglob("E=*")))] == [64, 128]


def test_a_damaged_table_or_another_release_is_refused_before_the_search(fakes, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.commands.sweep", None)
    (path := tmp_path / "E=4,N=32,device_name=Fake.json").write_text('{"1": {"BLOCK_SI')
    with pytest.raises(ValueError, match=r"Fake\.json is not a table of configs"):
        wb.tune_moe("vllm", TINY, out=tmp_path)
    assert path.read_text() == '{"1": {"BLOCK_SI'
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '0.0'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"cannot use the installed vLLM's MoE layer: No module .* for vLLM 0\.36"):
        wb.tune_moe("vllm", TINY, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("engine", "model", "options", "expected"),
    [
        ("sglang", "qwen3-30b-a3b", {"tp": 2, "dtype": "fp8"}, Layer(128, 384, 2048, 8, True)),
        ("sglang", "deepseek-v3", {"tp": 8}, Layer(257, 256, 7168, 9, True, shared=1)),
        ("sglang", "deepseek-v3", {"tp": 8, "fused_shared": False}, Layer(256, 256, 7168, 8, True)),
        ("sglang", "kimi-k2", {"tp": 16}, Layer(384, 128, 7168, 8, True)),
        ("sglang", "deepseek-v3", {"tp": 8, "ep": 4}, Layer(64, 1024, 7168, 8, True, ep=4)),
        ("vllm", "deepseek-v3", {"tp": 8}, Layer(256, 256, 7168, 8, True)),
        ("vllm", "mixtral", {"tp": 2, "ep": 4}, Layer(2, 14336, 4096, 2, False, ep=4)),
    ],
)
def test_a_ranks_part_of_the_layer(engine, model, options, expected):
    assert layer_of(engine, model, **{"ep": 1, "dtype": None, "fused_shared": None} | options) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--engine tgi", "engine is 'tgi'"),
        ("--model qwen4", "model is 'qwen4' but must be one of the presets"),
        ("--model top4of64-sigmoid", "does not give the experts' intermediate size"),
        ("--model nemotron-3-ultra", "only gated experts"),
        ("--model gpt-oss-120b", "stored as .*mxfp4.* give one of those"),
        ("--tp 5", "tp is 5, but the intermediate size 768 does not divide into 5"),
        ("--tp 4 --dtype fp8", "intermediate size is 192, but fp8 needs a multiple of 128: lower tp or raise ep"),
        ("--tp 0", "tp is 0"),
        ("--tp 3 --ep 3", "does not divide the model's 128 experts"),
        ("--tp 2 --ep 4", "ep is 4 but must divide tp"),
        ("--engine vllm --tp 4 --ep 2", "ep is 2 but must be 1 or a multiple of tp"),
        ("--dtype int4", "dtype is 'int4'"),
        ("--fused-shared", "needs SGLang, ep=1 and a model with one shared expert"),
        ("--tokens 1,many", "tokens is"),
        ("--budget 0", "budget is 0"),
        (f"--out {__file__}", "must be a folder"),
        ("", "SGLang is not installed here"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    command = f"tune-moe --engine sglang --model qwen3 --out {tmp_path}/out {arguments}"
    with pytest.raises((ValueError, TypeError, ImportError), match=message):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.no_gpu
def test_it_needs_a_gpu(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    with pytest.raises(NoGpuError, match="needs a GPU"):
        wb.engine_moe("vllm", "qwen3")


def test_a_batch_keeps_one_recorded_layers_skew(tmp_path):
    class Experts(torch.nn.Module):
        def forward(self, hidden, top_k_index):
            return hidden

    with wb.record_calls(experts := Experts()) as calls:
        for row in ([0, 1], [6, 7]):
            experts(torch.zeros(9, 2), torch.tensor([row] * 8 + [[-1, -1]]))
    calls.save(tmp_path / "calls.safetensors")
    layer = Layer(8, 32, 32, 2, False)
    recorded = recorded_ids(tmp_path / "calls.safetensors", layer)
    batches = [batch_ids(layer, 20, "recorded", recorded) for _ in range(40)]
    assert {tuple(ids.unique().tolist()) for ids in batches} == {(0, 1), (6, 7)}
    # The busiest rank comes first, and a fused shared expert gets every token.
    assert batch_ids(Layer(2, 32, 32, 2, False, ep=4), 1, "recorded", recorded[1:]).tolist() == [[0, 1]]
    assert batch_ids(Layer(9, 32, 32, 3, False, shared=1), 1, "recorded", recorded[1:]).tolist() == [[6, 7, 8]]
    with pytest.raises(ValueError, match="routing has the id 7, but the model has 4 experts"):
        recorded_ids(calls, Layer(4, 32, 32, 2, False))
    with pytest.raises(ValueError, match=r"no expert ids.*\[tokens, 4\]"):
        recorded_ids(calls, Layer(8, 32, 32, 4, False))


@pytest.mark.parametrize(("rows", "honest", "wrong"), [(1, 0.07, 0.09), (16, 0.03, 0.05), (32, 0.025, 0.035)])
def test_an_fp8_layer_that_is_scaled_wrongly_is_caught_at_any_batch_size(rows, honest, wrong):
    exact = torch.randn(rows, 2048, dtype=torch.float64)
    compare_layers(True, {"out": (exact + honest * torch.randn_like(exact)).bfloat16()}, {"out": exact}, None)
    with pytest.raises(wb.Mismatch, match="off overall"):
        compare_layers(True, {"out": (exact * (1 + wrong)).bfloat16()}, {"out": exact}, None)


@pytest.mark.parametrize(("is_fp8", "noise"), [(False, 0.004), (True, 0.015)])
def test_the_comparison_passes_rounding_and_catches_small_faults(is_fp8, noise):
    exact = torch.randn(131, 256, dtype=torch.float64) * torch.rand(131, 1)
    exact[5] = 0  # a token with no expert on this rank
    size = exact.std(1, keepdim=True)

    def passes(got):
        try:
            compare_layers(is_fp8, {"result": got.bfloat16()}, {"result": exact}, None)
        except wb.Mismatch:
            return False
        return True

    assert passes(exact + noise * size * torch.randn_like(exact))
    assert not passes(exact + 2.5 * noise * size * torch.randn_like(exact).clamp(-2, 2))
    for row, value in ((0, math.nan), (5, 1e-6), (9, exact[9, 0] + size[9, 0])):
        assert not passes(exact.index_put((torch.tensor(row), torch.tensor(0)), torch.as_tensor(value).double()))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"dtype": "fp8"}, {"tp": 2, "ep": 2}])
@pytest.mark.parametrize("engine", ENGINES)
def test_the_real_engine_loads_what_was_tuned(engine, options, tmp_path):
    module = pytest.importorskip(ENGINES[engine].modules[0], reason=f"{engine} is not installed")
    if "__file__" not in vars(module):
        pytest.skip(f"the installed {engine} lacks its MoE layer")
    model = TINY._replace(experts=16, hidden=512, intermediate=256)
    tuning = wb.tune_moe(engine, model, tokens=16, budget=10, out=tmp_path, store=tmp_path / "store.jsonl", **options)
    assert tuning.speedup() > 0
    assert not [trial for trial in tuning.sweep.rejected if trial.cause != "compile error"]
    assert tables_in(tuning.files)[0][16]["BLOCK_SIZE_N"] == tuning.sweep.best[0].config["BLOCK_SIZE_N"]


@pytest.mark.parametrize(
    ("engine", "configs"), [("sglang", [{"down_USE_TMA": False}, {"down_USE_TMA": True}]), ("vllm", [{}])]
)
def test_every_path_that_the_engine_must_build_runs_before_the_search(fakes, tmp_path, monkeypatch, engine, configs):
    checked = []
    monkeypatch.setattr("workbench.engines._tune.check_case", lambda *args, **_: checked.append(args[-1]))
    monkeypatch.setattr("workbench.commands.sweep", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        wb.tune_moe(engine, TINY, out=tmp_path)
    assert checked == configs


def test_an_exhaustive_record_holds_every_config_and_judges_a_searchs_winner(fakes, tmp_path, monkeypatch):
    layer, timer, quick_timer = wb.engine_moe("sglang", TINY), timer_of("sglang"), record_moe_sweep.QuickTimer
    fixed = {"BLOCK_SIZE_M": 16} | record_moe_sweep.FIXED
    few = {name: [value] for name, value in fixed.items()} | {"BLOCK_SIZE_N": [32, 64, 128]}
    monkeypatch.setattr(wb, "engine_moe", lambda *_: dataclasses.replace(layer, space=few))
    monkeypatch.setattr(wb, "sweep", functools.partial(wb.sweep, timer=timer))
    monkeypatch.setattr(
        record_moe_sweep, "QuickTimer", lambda impls, cache, _, chain: quick_timer(impls, cache, timer, chain)
    )
    monkeypatch.setattr(record_moe_sweep, "SIZES", (2, 8))
    monkeypatch.setattr(record_moe_sweep, "record_of", lambda model: tmp_path / "record.csv")

    record_moe_sweep.record("qwen3-30b-a3b")
    record = pd.read_csv(tmp_path / "record.csv")
    assert record["product"].tolist() == ["up"] * 3 + ["down"] * 3
    assert record["2"].tolist() == record["8"].tolist() == [13, 11, 13, 12, 11, 10]
    pairs = record_moe_sweep.pair_times("qwen3-30b-a3b", 8).set_index(["BLOCK_SIZE_N", "down_BLOCK_SIZE_N"])
    assert pairs["us"].unstack().values.tolist() == [[14, 13, 12], [12, 11, 10], [14, 13, 12]]

    best = record_moe_sweep.paired(fixed, fixed | {"BLOCK_SIZE_N": 128})
    for changes, ratio in (({}, 1), ({"BLOCK_SIZE_N": 256}, 1.4), ({"down_BLOCK_SIZE_N": 32}, 1.2)):
        assert measure_tune_moe.over_exhaustive_best(layer, "qwen3-30b-a3b", 8, best | changes) == pytest.approx(ratio)

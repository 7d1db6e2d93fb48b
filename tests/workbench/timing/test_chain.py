import dataclasses
import json

import pytest
import torch

import workbench as wb
from tests.support import DEVICE, ROOT, ROW_SUM, run_cell
from tests.workbench.timing.test_bench import made_up
from tests.workbench.tuning.fakes import doubling, looked_up
from workbench.common import tensors_in
from workbench.declaring import make_inputs, producer_of, timed_source
from workbench.timing import Floors
from workbench.timing._flops import arithmetic_of, count_flops
from workbench.tuning import SweepSettings

FLOORS = Floors(0.5, 2000, 1000, 8000, chain_launch_us=1.0, l2_bytes=6_000_000, tflops={"16-bit": 800})


def chained(times, chain_times, source="", **fields):
    bench = made_up(times, source)
    samples = [[us[i]] * 9 for i in range(2) for us in chain_times.values()]
    timings = [dataclasses.replace(t, chain=each, **fields) for t, each in zip(bench.timings, samples, strict=True)]
    return dataclasses.replace(bench, timings=timings, floors=FLOORS, chain=True)


def test_the_time_in_a_chain_decides_and_the_others_stay():
    bench = chained({"tiled": (1, 10), "peer": (2, 20)}, {"tiled": (4, 8), "peer": (2, 8)})
    ours = bench.frame.query("impl == 'tiled'")
    assert ours[["us", "chain_us", "cold_us", "warm_us", "ratio"]].values.tolist() == [
        [4, 4, 1, 0.5, 0.5],
        [8, 8, 10, 5, 1],
    ]
    assert "are for the time in a chain, cold" in repr(bench)
    # A producer leaves 6 of the 4 or 12 MB in L2.
    assert (ours.floor_us.tolist(), dataclasses.replace(bench, producer="x").frame.floor_us[::2].tolist()) == (
        [2, 6],
        [1, 3],
    )


@pytest.mark.parametrize("kind", ["bench", "sweep"])
def test_results_of_version_1_say_how_they_were_timed(kind):
    (result,) = wb.load(ROOT / f"tests/project/version_1/{kind}.json")
    assert not result.chain
    assert f"back to back, {result.cache}" in repr(result)


@pytest.mark.no_gpu
def test_a_recording_counts_as_a_chain_only_behind_the_same_producer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiled = run_cell(ROW_SUM)["tiled"]
    chained({"tiled": (2, 12)}, {"tiled": (3, 13)}, timed_source(tiled)).save("recorded/run.json")
    options = [{}, {"chain": False}, {"cache": "cold"}, {"cache": "warm"}, {"cache": "cold", "chain": True}]
    assert [wb.bench(tiled, **each).frame.us[0] for each in options] == [3, 2, 2, 1, 3]
    behind = run_cell(ROW_SUM.replace("writes=", "producer=lambda x, **_: x.neg_(), writes="))["tiled"]
    assert (wb.bench(behind).method, wb.bench(behind).frame.chain_us.isna().all()) == ("back to back, cold", True)


@pytest.mark.no_gpu
def test_a_store_never_serves_one_method_with_anothers_records(tmp_path):
    def reused(impl, **options):
        return wb.sweep(impl, store=tmp_path / "store", thorough=False, **options).reused

    impl, behind = doubling("a"), doubling("a")
    behind.op.producer = lambda x, **_: x.neg_()
    assert [reused(impl), reused(impl, chain=False), reused(behind)] == [0, 0, 0]
    assert [reused(impl), reused(behind, chain=False), reused(behind)] == [1, 1, 1]


def test_an_export_warns_if_auto_would_compare_two_methods(tmp_path):
    old = wb.sweep(doubling("a"), timer=looked_up({"a": 1}), store=tmp_path / "store")
    other = [dataclasses.replace(trial, impl="other") for trial in old.trials]
    old.export(table := tmp_path / "table.json")
    with pytest.warns(UserWarning, match="moody entries were timed by another method"):
        dataclasses.replace(old, trials=other, chain=True).export(table)
    assert [run.get("chain") for run in json.loads(table.read_text())["runs"].values()] == [None, True]


@pytest.mark.no_gpu
def test_an_op_may_have_its_own_parameter_named_chain(tmp_path):
    op = wb.op(inputs=lambda chain: {"x": torch.ones(chain)}, cases=wb.grid(chain=[1, 2]), name="own")(lambda x: -x)
    sweep = wb.sweep(op.impl(lambda x: -x, name="negated"), chain=2, thorough=False, store=tmp_path / "store")
    assert [trial.case for trial in sweep.trials] == [{"chain": 2}]


def test_the_floor_is_the_higher_of_memory_and_arithmetic():
    bench = chained({"tiled": (1, 1)}, {"tiled": (5.2, 12)}, flops=4 * 10**9, arithmetic="16-bit")
    assert bench.frame[["floor_us", "at_floor"]].values.tolist() == [[5, True], [6, False]]
    assert bench.frame.tflops.round().tolist() == [769, 333]
    *_, roof = bench.plot(roofline=True).data
    assert (roof.x[1], roof.y[1:]) == (400, (800, 800))


def test_a_count_that_a_kernel_disproves_is_not_a_floor():
    bench = chained({"tiled": (1, 1)}, {"tiled": (2.5, 12)}, flops=4 * 10**9, arithmetic="16-bit")
    assert (bench.frame.floor_us[0], bench.frame.at_floor[0]) == (2, False)
    assert "beats the compute limit at tokens=1" in repr(bench)


@pytest.mark.parametrize(
    ("dtypes", "options", "expected"),
    [
        ((torch.float16, torch.float16), {}, (2 * 32 * 48 * 16, "16-bit")),
        ((torch.float8_e4m3fn, torch.float8_e4m3fn), {}, (2 * 32 * 48 * 16, "8-bit")),
        ((torch.float32, torch.float32), {"allow_tf32": True}, (2 * 32 * 48 * 16, "tf32")),
        ((torch.float32, torch.float32), {"flops": lambda a, **_: a.numel()}, (32 * 48, "fp32")),
    ],
)
def test_operations_are_counted_in_the_inputs_type_though_the_reference_widens_them(dtypes, options, expected):
    def inputs():
        return {
            "a": torch.ones(32, 48).to(dtypes[0]),
            "b": torch.ones(48, 16).to(dtypes[1]),
            "scale": torch.ones(32, 1),
        }

    op = wb.op(inputs=inputs, name="product", **options)(lambda a, b, scale: a.double() @ b.double() * scale)
    assert (count_flops(op, make_inputs(op, {})), arithmetic_of(op, make_inputs(op, {}))) == expected


def test_bad_flops_and_producers_are_named():
    for name in ("flops", "producer"):
        with pytest.raises(TypeError, match=f"{name} is int but must be a function"):
            wb.op(inputs=dict, **{name: 5})
    op = wb.op(inputs=lambda: {}, name="odd", flops=lambda: "many")(lambda: None)
    with pytest.raises(ValueError, match="flops function of odd returned 'many'"):
        count_flops(op, {})


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("topk_route", {"tokens": 3, "values": "skewed", "dtype": torch.bfloat16}),
        pytest.param("topk_route", {"tokens": 300, "values": "skewed"}, marks=pytest.mark.gpu),
        *(("align_blocks", {"tokens": 3, "routing": routing}) for routing in ("skewed", "one expert", "invalid")),
        ("permute", {"tokens": 3, "hidden": 8, "experts": 6, "top_k": 3}),
    ],
)
def test_a_producer_writes_the_cases_own_routing(name, case):
    op = wb.ops[name]
    inputs = make_inputs(op, case)
    written = next(tensor for path, tensor in tensors_in(inputs).items() if path in ("logits", "ids"))
    expected = written.clone()
    for _ in range(2):
        wb.Impl(op, "producer", op.producer)(**inputs)
        assert torch.equal(written, expected)
        written.zero_()


@pytest.mark.parametrize("name", wb.ops)
def test_every_built_in_op_declares_a_producer_that_takes_its_edge_cases(name):
    op = wb.ops[name]
    assert producer_of(op) == SweepSettings([op["auto"]], op.cache).producer != ""
    for case in op.checks if DEVICE == "cuda" or name != "topk_route" else []:
        wb.Impl(op, "producer", op.producer)(**make_inputs(op, case))


@pytest.mark.gpu
def test_a_real_chain_counts_the_op_and_not_its_producer(tmp_path):
    calls = []

    def producer(x, **_):
        calls.append(1)
        for _ in range(20):
            x.neg_()

    op = wb.op(inputs=lambda: {"x": torch.ones(8, 8)}, name="product", producer=producer, cache="warm")(lambda x: x @ x)
    bench = wb.bench(op.impl(lambda x, *, n=1: x @ x, name="mine", n=[1, 2]), peers=False, isolate=False)
    (timing,) = bench.timings
    assert (bench.method, bool(calls), len(timing.chain)) == ("in a chain, behind its producer", True, 21)
    assert (timing.flops, timing.launches, list(bench.floors.tflops)) == (2 * 8**3, 1, ["fp32"])
    bench.save(tmp_path / "bench.json")
    assert wb.load(tmp_path / "bench.json") == [bench]
    op.producer = lambda: None
    for command in (wb.bench, lambda impl, **_: wb.sweep(impl, store=tmp_path / "store")):
        with pytest.raises(TypeError, match="Raised by the op's producer"):
            command(op["mine"], peers=False)


def test_a_time_that_drowns_in_its_producers_noise_gets_no_verdict():
    bench = chained({"tiled": (2, 2), "peer": (2, 2)}, {"tiled": (2, 2), "peer": (2, 2)})
    drowned = dataclasses.replace(bench.timings[0], chain=[0.05] * 6 + [9] * 3)
    bench = dataclasses.replace(bench, timings=[drowned, *bench.timings[1:]])
    assert bench.frame[["verdict", "at_floor", "too_noisy"]].values.tolist()[0] == ["unresolved", False, True]
    assert repr(bench).splitlines()[1].startswith("tiled has no ratio: in 1 case the chain's noise")


@pytest.mark.parametrize(
    ("repeated", "chain", "verdict"),
    [(2, 2.4, "unresolved"), (2, 2.6, "slower"), (2.4, 2.4, "slower"), (1.4, 2.4, "slower"), (2, 2.01, "same")],
)
def test_a_small_difference_that_only_the_chain_shows_may_be_the_captures(repeated, chain, verdict):
    bench = chained({"tiled": (repeated, 9), "peer": (2, 9)}, {"tiled": (chain, 9), "peer": (2, 9)})
    assert bench.frame.verdict[0] == verdict

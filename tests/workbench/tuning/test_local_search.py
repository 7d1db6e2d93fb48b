import collections
import dataclasses
import math
import os

import pytest
import torch

import workbench as wb
from tests.support import ROOT, run_cell
from tests.workbench.tuning.fakes import inputs, replayed
from workbench.checking import Checker, compile_ahead
from workbench.isolation import CompilePool, Worker

SIZES = [2**power for power in range(8)]


def tiled(sizes=(1,), **options):
    """Six parameters with eight values each: 262,144 configs. It is wrong where `c` is 1 and `d` is 64."""

    @wb.op(inputs=inputs, writes=["out"], cases=wb.grid(n=list(sizes)))
    def double(x, out):
        out.copy_(2 * x)

    @double.impl(**dict.fromkeys("abcdef", SIZES) | options)
    def launcher(x, out, *, a=1, b=1, c=1, d=1, e=1, f=1):
        out.copy_((3 if (c, d) == (1, 64) else 2) * x)

    return launcher


BEST = {"a": 16, "b": 16, "c": 2, "d": 64, "e": 8, "f": 4}


def bowl(config):
    """Least at BEST. `a` and `b` must move together, and the wrong configs look the fastest of all."""
    logs = {name: math.log2(config[name] / best) for name, best in BEST.items()}
    return (
        1
        if (config["c"], config["d"]) == (1, 64)
        else 10 + sum(map(abs, logs.values())) + 3 * abs(logs["a"] - logs["b"])
    )


def search(impl, store, **options):
    options = {"timer": lambda run, config: bowl(config), "thorough": False} | options
    return wb.sweep(impl, search="local", store=store, **options)


def test_it_finds_the_best_right_config_in_a_tiny_part_of_the_space(store):
    sweep = search(tiled(), store)
    assert sweep.best[0].config == BEST
    assert len(sweep.trials) < 300
    assert {(t.config["c"], t.config["d"], t.cause) for t in sweep.rejected} == {(1, 64, "wrong")}
    assert [trial.config for trial in sweep.trials if trial.is_incumbent] == [dict.fromkeys("abcdef", 1)]
    assert "The search was local, so a faster config may exist." in repr(sweep)
    sweep.save(store.with_name("sweep.json"))
    assert wb.load(store.with_name("sweep.json"))[0].search == "local"

    again = search(tiled(), store)
    assert (again.trials, again.reused) == (sweep.trials, len(sweep.trials))

    # Another size starts from that winner, even in a later sweep.
    assert search(tiled(sizes=[2]), store, budget=1e-3).trials[1].config == BEST


def test_a_search_that_ran_out_of_budget_resumes(store):
    impl = tiled(sizes=[1, 2], c=[2], d=[64], e=[8], f=[4])
    cut_short = search(impl, store, budget=1e-3)
    assert [trial.is_incumbent for trial in cut_short.trials if trial.status != "not tried"] == [True, True]
    resumed = search(impl, store)
    assert [trial.config for trial in resumed.best] == [BEST, BEST]
    assert resumed.reused == 2


def test_only_the_incumbent_is_outside_the_constraints_and_the_narrowed_values(store):
    sweep = search(tiled(where=lambda a, b: a * b == 64), store, c=[4, 8], d=64, e=8, f=4)
    incumbent, *others = (trial.config for trial in sweep.trials)
    assert incumbent == dict.fromkeys("abcdef", 1)
    assert all(c["a"] * c["b"] == 64 and c["c"] in (4, 8) and c["d"] == 64 for c in others)
    assert sweep.best[0].config == BEST | {"a": 8, "b": 8, "c": 4}


@pytest.mark.no_gpu
def test_with_nothing_to_time_it_checks_a_sample(store):
    sweep = search(tiled(a=[1, 2]), store, timer=None)
    assert [trial.status for trial in sweep.trials] == ["passed"] * 13


def test_bad_arguments_and_a_parameter_named_search(store):
    with pytest.raises(ValueError, match="search is 'random'"):
        wb.sweep(tiled(), search="random")
    with pytest.raises(ValueError, match=r'262,144 configs .* Pass search="local"'):
        wb.sweep(tiled())
    with pytest.raises(ValueError, match="a has 1,000,000,000 values"):
        search(tiled(), store, a=range(10**9))

    @tiled().op.impl(search=["linear", "binary", "local"])
    def looks_up(x, out, *, search="linear"):
        out.copy_(2 * x)

    sweep = wb.sweep(looks_up, search="local", store=store, thorough=False, timer=lambda run, config: 1)
    assert (sweep.search, [trial.config["search"] for trial in sweep.trials]) == ("exhaustive", ["linear", "local"])


def test_the_incumbents_neighbours_are_tried_first():
    start = dict.fromkeys("abcdef", 8)
    tried = [dict(config) for config in replayed(tiled(), lambda config: 1 if config == start else 2, start)]
    neighbours = [start | {name: value} for name in start for value in (4, 16)]
    assert sorted(tried[2:14], key=str) == sorted(neighbours, key=str)


def test_listed_configs_long_ranges_and_values_that_are_not_numbers():
    listed = [{"a": a, "b": b} for a in SIZES for b in SIZES if a >= b]
    values = {"c": range(1, 2000), "d": [None, "rows", torch.float16, (1, 2)], "e": [False, True], "f": [1]}

    def time_of(config):
        if config["d"] == "rows":
            return math.nan
        tile = abs(math.log2(config["a"] / 64)) + abs(math.log2(config["b"] / 4))
        return 10 + tile + abs(config["c"] - 700) / 300 + (config["d"] != torch.float16) + (not config["e"])

    impl = tiled().op.impl(tiled().function, configs=listed, **values)
    times = replayed(impl, time_of)
    assert min(us for us in times.values() if us > 0) < 10.3
    assert len(times) < 300


def test_it_comes_within_3_percent_on_a_sweep_that_was_recorded_on_a_gpu():
    sweeps = wb.load(ROOT / "workbench/recorded/sweep_topk_route.json")
    by_case = collections.defaultdict(dict)
    for trial in (trial for sweep in sweeps for trial in sweep.trials):
        if trial.impl == "cuda" and trial.us:
            by_case[str(trial.case)][tuple(trial.config.items())] = trial.us
    recorded = max(by_case.values(), key=len)
    assert len(recorded) >= 40
    impl = wb.ops["topk_route"]["cuda"]
    impl = dataclasses.replace(impl.op, impls={}).impl(impl.function, configs=list(map(dict, recorded)))
    times = replayed(impl, lambda config: recorded.get(tuple(config.items())))
    assert min(filter(None, times.values())) <= 1.03 * min(recorded.values()) < max(recorded.values()) / 1.2
    assert len(times) < len(recorded)


NEEDS_REAL_TENSORS = """
import triton
import triton.language as tl


@triton.jit
def kernel(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count)


def launcher(x, out, *, BLOCK=32):
    x.cpu()  # like a C++ extension, this cannot take a meta tensor
    kernel[triton.cdiv(x.numel(), BLOCK),](x, out, x.numel(), BLOCK)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the pool needs two cores")
def test_a_launcher_that_needs_real_tensors_is_compiled_ahead(tmp_path, monkeypatch):
    impl = tiled().op.impl(run_cell(NEEDS_REAL_TENSORS)["launcher"], BLOCK=[32, 64, 128, 256])
    candidates = [("launcher", {"BLOCK": block}) for block in impl.space["BLOCK"]]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with Worker(Checker([impl])) as worker, CompilePool([impl], worker.call("machine").arch) as pool:
        compile_ahead(worker, pool, [({"n": 1}, candidates)], every_layout=False)
        ahead = set(tmp_path.rglob("*.cubin"))
        for _, config in candidates:
            worker.call("compile", "launcher", {"n": 1}, config)
            worker.call("check_case", "launcher", {"n": 1}, config, False)
    assert len(ahead) == 4
    assert set(tmp_path.rglob("*.cubin")) == ahead

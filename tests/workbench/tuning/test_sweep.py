import collections
import contextlib
import itertools
import os
import time
import types

import pytest
import torch

import serving_kernels as sk
import workbench as wb
from tests.support import DEVICE, ROW_SUM, run_cell
from tests.workbench.tuning.fakes import doubling, looked_up, winners
from workbench.tuning import _executors
from workbench.views._progress import _Bar

CUDA_CELL = '''
import torch
import workbench as wb
from serving_kernels.runtime import CudaKernel

kernel = CudaKernel("""
extern "C" __global__ void twice(const float* x, float* out) {
  static_assert(MODE != 1, "mode 1 does not compile");
  if (MODE == 2) out[1ll << 40] = 0;
  if (MODE == 3) for (long long start = clock64(); clock64() - start < 30'000'000'000ll;) {}
  out[threadIdx.x] = 2 * x[threadIdx.x];
}""", "twice")

@wb.op(inputs=lambda: dict(x=torch.randn(32), out=torch.empty(32)), writes=["out"])
def twice(x, out):
    out.copy_(2 * x)

@twice.impl(MODE=[0, 1, 2, 3, 4])
def in_cuda(x, out, *, MODE=0):
    kernel.launch(1, 32, x, out, defines=dict(MODE=MODE))
'''


def causes(sweep, name="mode"):
    return {trial.config[name]: trial.cause for trial in sweep.rejected}


def test_each_failure_costs_one_config_and_has_its_own_reason(store):
    impl = doubling(["good", "raises", "aborts", "hangs", "faster"])
    sweep = wb.sweep(impl, timer=looked_up({"good": 12, "faster": 10}), timeout=3, store=store)
    assert winners(sweep) == ["faster"]
    assert causes(sweep) == {"raises": "error", "aborts": "abort", "hangs": "hang"}
    assert {trial.reason for trial in sweep.rejected} == {
        "ZeroDivisionError: no luck",
        "the worker was ended by SIGABRT",
        "no answer within 3 s",
    }


def test_when_every_config_fails_it_raises_and_there_is_no_winner(store, tables):
    with pytest.raises(wb.SweepFailed, match=r"(?s)all 2 configs .* no luck.*SIGABRT") as caught:
        wb.sweep(doubling(["raises", "aborts"]), timer=looked_up({}), store=store)
    with pytest.raises(ValueError, match="no table"):
        caught.value.sweep.export()
    assert not tables.exists()


@pytest.mark.parametrize(
    "modes", [["right", "stops short", "writes nothing"], ["writes nothing", "stops short", "right"]]
)
def test_a_fast_wrong_config_cannot_hide_behind_a_right_one(store, modes):
    sweep = wb.sweep(doubling(modes), timer=looked_up({"right": 9, "stops short": 2, "writes nothing": 1}), store=store)
    assert winners(sweep) == ["right"]
    assert causes(sweep) == {"stops short": "wrong", "writes nothing": "wrong"}


@pytest.mark.parametrize("where_it_fails", [{"sizes": [1], "checks": [{"n": 7}]}, {"sizes": [1, 7]}])
def test_a_config_that_is_wrong_on_any_case_wins_none(store, where_it_fails):
    impl = doubling(["slow", "fails at 7", "second"], **where_it_fails)
    sweep = wb.sweep(impl, timer=looked_up({"slow": 9, "fails at 7": 1, "second": 5}), store=store)
    assert set(winners(sweep)) == {"second"}
    assert "at n=7" in sweep.rejected[0].reason


def test_a_cell_kernel_with_a_config_that_does_not_compile(store):
    sweep = wb.sweep(
        run_cell(
            ROW_SUM.replace(
                "    return first + second", "    tl.static_assert(first.shape[0] != 32)\n    return first + second"
            )
        )["tiled"],
        store=store,
    )
    assert causes(sweep, "BLOCK") == {32: "compile error"}
    statuses = {trial.status for trial in sweep.trials if trial.config["BLOCK"] != 32}
    assert statuses == {"passed"} if DEVICE == "cpu" else statuses <= {"confirmed", "timed", "dropped"}
    assert "3 configs, 1 rejected" in repr(sweep)
    assert {"tokens", "BLOCK", "us", "status"} <= set(sweep.frame.columns)


@pytest.mark.no_gpu
def test_without_a_gpu_cuda_is_compiled_and_nothing_is_timed(store):
    sweep = wb.sweep(run_cell(CUDA_CELL)["in_cuda"], store=store)
    assert causes(sweep, "MODE") == {1: "compile error"}
    assert "mode 1 does not compile" in sweep.rejected[0].reason
    assert collections.Counter(trial.status for trial in sweep.trials) == {"compiled": 4, "rejected": 1}
    assert (sweep.best, sweep.frame.us.isna().all()) == ([], True)
    assert "no recorded result" in repr(sweep)


@pytest.mark.gpu
def test_this_process_keeps_its_gpu_through_an_illegal_access_and_a_hang(store):
    before = torch.ones(4, device="cuda")
    sweep = wb.sweep(run_cell(CUDA_CELL)["in_cuda"], timeout=6, store=store)
    assert causes(sweep, "MODE") == {1: "compile error", 2: "GPU fault", 3: "hang"}
    assert sweep.best[0].config["MODE"] in (0, 4)
    assert before.sum().item() == 4


def test_tuning_leaves_an_update_in_place_to_be_applied_once(store):
    x = torch.tensor([1.0, 2, 3, 4], device=DEVICE)
    op = wb.op(inputs=lambda: {"x": x}, writes=["x"], name="double")(lambda x: x.mul_(2))
    impl = op.impl(lambda x, mode="a": x.add_(x), name="adds", mode=["a", "b", "c"])
    for _ in range(2):
        assert not wb.sweep(impl, timer=lambda run, config: (run(), 1)[1], store=store).rejected
    assert impl(x).tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("modes", [["A", "B"], ["B", "A"]])
def test_slow_first_calls_do_not_count(store, modes):
    calls = collections.Counter()

    def timer(run, config):
        calls[config["mode"]] += 1
        return 12 if config["mode"] == "B" else 30 if calls["A"] <= 5 else 10

    sweep = wb.sweep(doubling(modes), timer=timer, store=store)
    assert winners(sweep) == ["A"]
    assert (sweep.timer.split()[0], sweep.cache) == ("custom", "cold")


def test_a_config_that_is_only_fast_at_first_does_not_win(store):
    calls = collections.Counter()

    def timer(run, config):
        calls[config["mode"]] += 1
        return 10 if config["mode"] == "steady" else 5 if calls["lucky"] <= 12 else 11

    (best,) = wb.sweep(doubling(["steady", "lucky"]), timer=timer, store=store).best
    assert (best.config["mode"], best.us) == ("steady", 10)


@pytest.mark.parametrize(("challenger", "winner"), [(9.9, "incumbent"), (9.5, "challenger")])
def test_the_incumbent_is_kept_on_a_tie_and_clear_losers_are_dropped(store, challenger, winner):
    times = {"incumbent": 10, "challenger": challenger, "loser": 20}
    sweep = wb.sweep(doubling(list(times)), timer=looked_up(times), store=store)
    assert winners(sweep) == [winner]
    assert [trial.config["mode"] for trial in sweep.trials if trial.in_table] == [winner]
    assert [trial.config["mode"] for trial in sweep.trials if trial.status == "dropped"] == ["loser"]


def test_constraints_and_narrowing(store):
    impl, timer = doubling("abcd", sizes=[1, 2]), looked_up(dict.fromkeys("abcde", 1))
    sweep = wb.sweep(impl, mode=["b", "e"], where=lambda mode, n: mode != "e" or n == 2, timer=timer, store=store)
    assert sorted((t.case["n"], t.config["mode"]) for t in sweep.trials) == [
        (1, "a"),
        (1, "b"),
        (2, "a"),
        (2, "b"),
        (2, "e"),
    ]
    with pytest.raises(ValueError, match="where takes mood"):
        wb.sweep(impl, where=lambda mood: True, store=store)


def test_a_spent_budget_still_times_the_incumbent_and_names_what_it_left(store):
    def slow_timer(run, config):
        time.sleep(0.01)
        return 1

    sweep = wb.sweep(doubling("abcd"), budget=1e-3, timer=slow_timer, store=store)
    assert [trial.status for trial in sweep.trials] == ["confirmed"] + ["not tried"] * 3


def test_the_last_case_gets_as_much_of_the_budget_as_the_others(monkeypatch):
    clock, searched = types.SimpleNamespace(now=0), []

    def search(known, seconds, overrun):
        searched.append(seconds)
        clock.now += seconds + overrun
        return []

    searcher = types.SimpleNamespace(search=search, machine=None, small_cases=None)
    monkeypatch.setattr(_executors, "Searcher", lambda _: contextlib.nullcontext(searcher))
    monkeypatch.setattr(_executors, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    # The first case also waits for a slow start, which the others must not take for their own cost.
    jobs = [("search", (overrun,)) for overrun in [12] + [2] * 17]
    list(_executors.LocalExecutor(None).run(jobs, {}, deadline=126))
    assert searched[2:] == pytest.approx([searched[2]] * 16)
    assert clock.now == pytest.approx(126)


def test_a_huge_space_is_refused_before_it_is_expanded():
    with pytest.raises(ValueError, match=r"1,000,000,000,000 configs .* at most 10,000"):
        wb.sweep(doubling("ab"), mode=range(10**12))


def test_an_op_that_cannot_be_sent_to_a_worker_is_explained(store):
    steps = (n for n in range(3))
    impl = doubling("a").op.impl(lambda x, out: next(steps), name="holds_a_generator")
    with pytest.raises(TypeError, match=r"cannot be sent to a worker process: .*generator"):
        wb.sweep(impl, store=store)


@pytest.mark.gpu
def test_auto_runs_the_swept_config(store, tables, monkeypatch):
    from serving_kernels.moe.reduce import cuda_impl

    sweep = wb.sweep(
        wb.ops["sum_reduce"]["cuda"],
        tokens=32,
        hidden=512,
        THREADS=[32, 64],
        PACKS=2,
        STREAM=True,
        PDL=True,
        store=store,
    )
    sweep.export()
    (tabled,) = [trial for trial in sweep.trials if trial.in_table]
    launches, launch = [], cuda_impl._KERNEL.launch
    monkeypatch.setattr(cuda_impl._KERNEL, "launch", lambda *a, **k: launches.append(k["defines"]) or launch(*a, **k))
    assert (sk.sum_reduce(torch.ones(32, 8, 512, dtype=torch.bfloat16, device="cuda")) == 8).all()
    assert [(d["THREADS"], d["PACKS"]) for d in launches] == [(tabled.config["THREADS"], tabled.config["PACKS"])]


def test_a_winner_faces_the_other_layouts_on_the_case_that_it_won(store):
    times = {"right": 9, "ignores strides": 1}
    sweep = wb.sweep(doubling(list(times), sizes=[1, 4]), timer=looked_up(times), store=store)
    assert winners(sweep) == ["right", "right"]
    assert "padded rows" in sweep.rejected[0].reason


@pytest.mark.parametrize("fail", [os.abort, lambda: 1 / 0])
def test_the_runner_up_wins_if_the_best_fails_when_remeasured(store, tmp_path, fail):
    def timer(run, config):
        with (tmp_path / config["mode"]).open("ab") as calls:
            if config["mode"] == "best" and calls.write(b".") and calls.tell() > 12:
                fail()
        return {"slow": 9, "best": 1, "second": 2}[config["mode"]]

    sweep = wb.sweep(doubling(["slow", "best", "second"]), timer=timer, store=store)
    assert (winners(sweep), list(causes(sweep))) == (["second"], ["best"])


def test_an_error_that_may_be_the_machines_is_tried_again(store, tmp_path):
    needed = tmp_path / "needed"
    impl = doubling("a").op.impl(lambda x, out: (needed.stat(), out.copy_(2 * x)), name="needy")
    with pytest.raises(wb.SweepFailed, match="FileNotFoundError"):
        wb.sweep(impl, store=store)
    needed.touch()
    assert not wb.sweep(impl, store=store).rejected


def test_a_function_as_a_config_counts_by_its_code_and_cannot_be_exported(store, tables):
    def swept(body):
        step = run_cell(f"def step(x): return {body}")["step"]
        impl = doubling("a").op.impl(lambda x, out, f=torch.neg: out.copy_(f(x)), name="calls", f=[step])
        return wb.sweep(impl, timer=lambda run, config: 1, store=store)

    with pytest.raises(ValueError, match="but f has other values"):
        swept("2 * x").export()
    with pytest.raises(wb.SweepFailed):
        swept("3 * x")


def test_progress_counts_every_trial(store, monkeypatch):
    steps = collections.Counter()
    monkeypatch.setattr(_Bar, "expect", lambda _, count: steps.update(expected=count))
    monkeypatch.setattr(_Bar, "advance", lambda _: steps.update(done=1))
    wb.sweep(doubling("abc", sizes=[1, 2]), timer=lambda run, config: 1, store=store)
    assert steps == {"expected": 6, "done": 6}


@pytest.mark.parametrize("shift", [1.3, 0.7])
@pytest.mark.parametrize("after_calls", [11, 25])
def test_a_shift_in_all_times_during_the_search_does_not_change_the_winner(store, shift, after_calls):
    times, calls = {"incumbent": 10, "a": 10.5, "b": 9, "c": 9.6}, itertools.count()

    def timer(run, config):
        return times[config["mode"]] * (shift if next(calls) >= after_calls else 1)

    sweep = wb.sweep(doubling(list(times)), timer=timer, store=store)
    assert winners(sweep) == ["b"]
    assert {t.config["mode"]: t.us for t in sweep.trials} == pytest.approx({k: v * shift for k, v in times.items()})


def test_a_noisy_first_timing_does_not_keep_the_best_config_off_the_shortlist(store):
    calls = collections.Counter()

    def timer(run, config):
        calls[mode := config["mode"]] += 1
        return 5 if mode == "lucky" and calls[mode] <= 11 else {"incumbent": 10, "lucky": 11, "best": 8}[mode]

    sweep = wb.sweep(doubling(["incumbent", "lucky", "best"]), timer=timer, store=store)
    assert winners(sweep) == ["best"]
    assert {trial.config["mode"]: trial.us for trial in sweep.trials} == {"incumbent": 10, "lucky": 11, "best": 8}

import contextlib
import gc
import math
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import serving_kernels as sk
from serving_kernels.graphs import CaptureError, GraphPolicy, GraphRunner, _streams, is_capturing
from tests.support import BOTH_DEVICES, kernels
from workbench.common import capture, keep_gpu_busy


@pytest.fixture(params=BOTH_DEVICES)
def device(request):
    return request.param


def double(x, live_tokens):
    return 2 * x


def doubler(device, sizes=(2, 4), **options):
    return GraphRunner(double, {"x": torch.ones(1, 3, device=device)}, sizes, **options)


def test_captures_largest_first_on_padding_alone_and_on_the_capture_path(device):
    calls, seen = [], torch.zeros((), device=device)

    def step(x, live_tokens):
        calls.append((len(x), is_capturing()))
        seen.add_(x.sum() + live_tokens[0])
        return x + 1

    runner = GraphRunner(step, {"x": torch.ones(7, device=device)}, 5)
    assert (runner.sizes, runner.uses_graphs) == ((1, 2, 4, 5), device == "cuda")
    assert list(dict.fromkeys(calls)) == [(5, True), (4, True), (2, True), (1, True)]
    assert seen == 0
    calls.clear()
    for rows in (3, 6):
        runner(x=torch.ones(rows, device=device))
    assert calls == ([] if runner.uses_graphs else [(4, True)]) + [(6, False)]
    assert seen == 2 * (3 + 6)


def test_every_batch_gets_fresh_padding_and_its_own_count(device):
    def step(x, slots, live_tokens):
        whole = torch.stack([x.sum(), slots.sum().float(), x.new_full((), len(x))])
        return {"rows": (x * slots[:, None], None), "whole": [whole, live_tokens + 0]}

    examples = {"x": torch.empty(0, 2, device=device), "slots": torch.empty(0, dtype=torch.int64, device=device)}
    runner = GraphRunner(step, examples, [8, 3, 3], padding={"slots": -1})
    for rows, size in [(8, 8), (5, 8), (9, 9), (0, 3), (3, 3), (3, 3), (1, 3), (4, 8)]:
        x, slots = torch.randint(9, (2, rows), device=device).float().T, torch.arange(rows, device=device)
        result = runner(slots=slots, x=x)
        assert_close(result["rows"], (x * slots[:, None], None))
        assert [part.tolist() for part in result["whole"]] == [[x.sum(), slots.sum() - (size - rows), size], [rows]]


def test_padded_rows_are_not_treated_as_real(device):
    load = torch.zeros(4, dtype=torch.int32, device=device)

    def step(logits, live_tokens):
        routing = sk.topk_route(logits, 2, post=sk.PostProcess(live_tokens=live_tokens, load=load, shared_experts=1))
        return routing, routing.ids[-1], routing.weights[-1]  # the last row comes back even if it is padding

    logits = torch.tensor([[0.0, 1, 3, 2], [3, 2, 1, 0], [0, 3, 2, 1], [3, 0, 1, 2]], device=device)
    runner = GraphRunner(step, {"logits": logits}, [4], padding={"logits": math.nan})
    assert not load.any()
    for rows, counts in [(4, [2, 2, 2, 2]), (1, [0, 0, 1, 1]), (0, [0, 0, 0, 0])]:
        load.zero_()
        routing, last_ids, last_weights = runner(logits=logits[:rows])
        assert load.tolist() == counts
        assert routing.ids.tolist() == [[2, 3, 4], [0, 1, 4], [1, 2, 4], [0, 3, 4]][:rows]
        assert rows == 4 or (last_ids.tolist(), last_weights.tolist()) == ([-1] * 3, [0] * 3)


def test_a_graph_does_not_point_at_freed_workspace(device):
    to_physical = torch.arange(4, device=device)
    state = {"scratch": torch.empty(2, 16, device=device)}  # on this stream, whose next allocations would reuse it

    def step(logits, hidden, live_tokens):
        post = sk.PostProcess(to_physical=to_physical, live_tokens=live_tokens)
        weights, ids, _ = sk.topk_route(logits, 2, post=post)
        permuted, offsets, rows = sk.permute(hidden, ids, 4)
        if len(state["scratch"]) < len(hidden):
            state["scratch"] = torch.empty_like(hidden)
        out = state["scratch"][: len(hidden)]
        sk.sum_reduce(permuted, weights=weights, rows=rows, out=out)
        return out + 1, ids, offsets

    def batch(rows):
        return {"logits": torch.randn(rows, 4, device=device), "hidden": torch.randn(rows, 16, device=device)}

    small, first = batch(2), weakref.ref(state["scratch"].untyped_storage())
    runner = GraphRunner(step, small, [2])
    runner(**batch(4096))
    sevens = [torch.full((2, 16), 77.0, device=device) for _ in range(32)]
    to_physical.copy_(to_physical.flip(0))
    assert_close(runner(**small), step(**small, live_tokens=None))
    assert all((tensor == 77).all() for tensor in sevens)
    assert first() is not None
    del runner
    assert first() is None


def test_temporaries_of_the_warm_up_are_not_kept():
    temporaries = []

    def step(x, live_tokens):
        temporaries.append(weakref.ref((half := x / 2).untyped_storage()))
        return half + 1

    runner = GraphRunner(step, {"x": torch.ones(1)}, [2, 4])
    assert runner.sizes
    assert [temporary() for temporary in temporaries] == [None] * 4


def test_results_are_copies_unless_views_are_asked_for(device):
    for copy, value in ((True, 2), (False, 6)):
        runner = doubler(device, copy=copy)
        first = runner(x=torch.ones(4, 3, device=device))
        runner(x=torch.full((4, 3), 3.0, device=device))
        assert (first == value).all()


def test_a_result_that_happens_to_be_as_long_as_the_only_size_is_not_cut(device):
    runner = GraphRunner(lambda x, live_tokens: (x, x.sum(0)), {"x": torch.ones(1, 4, device=device)}, [4])
    assert [list(part.shape) for part in runner(x=torch.ones(3, 4, device=device))] == [[3, 4], [4]]


@pytest.mark.parametrize("built", [torch.inference_mode, contextlib.nullcontext])
def test_any_autograd_mode(device, built):
    layer = torch.nn.Linear(3, 3, device=device)
    with built():
        runner = GraphRunner(lambda x, live_tokens: layer(x), {"x": torch.ones(1, 3, device=device)}, [2])
    for called in (torch.inference_mode, contextlib.nullcontext):
        for rows in (1, 2, 3):
            with called():
                x = torch.randn(rows, 3, device=device, requires_grad=True)
                result = runner(x=x)
                assert not result.requires_grad
                assert_close(result, layer(x))


def test_a_policy_decides_for_the_phase(device):
    with pytest.warns(UserWarning, match="off for decode"):
        policy = GraphPolicy().resolve(types.SimpleNamespace(capture_fallbacks={"decode": "it needs the host"}))
    prefill, decode = (doubler(device, 9, policy=policy, phase=phase) for phase in ("prefill", "decode"))
    assert (prefill.sizes, decode.sizes, decode.uses_graphs) == ((4, 8), (), False)
    assert decode(x=torch.ones(1, 3, device=device)).tolist() == [[2, 2, 2]]
    with pytest.raises(RuntimeError, match="resolve"):
        doubler(device, policy=GraphPolicy(), phase="decode")


def test_threads_with_their_own_streams(device):
    def step(x, live_tokens):
        time.sleep(0)
        return x * live_tokens

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            batches = [torch.full((1 + (value + i) % 5,), float(value), device=device) for i in range(40)]
            results = [runner(x=x) for x in batches]
            return all(torch.equal(result, x * len(x)) for result, x in zip(results, batches, strict=True))

    runner = GraphRunner(step, {"x": torch.ones(1, device=device)}, [2, 4])
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


@pytest.mark.gpu
def test_a_second_stream_waits_for_the_first():
    def slow(x, live_tokens):
        keep_gpu_busy(microseconds=20_000)
        return x * live_tokens

    batches, results = [torch.full((rows,), float(rows), device="cuda") for rows in (4, 3, 5)], []
    runner = GraphRunner(slow, {"x": batches[0]}, [4])
    streams = [torch.cuda.Stream() for _ in batches]
    for _ in range(2):  # the first time, allocating may wait for the GPU
        results.clear()
        torch.cuda.synchronize()
        for x, stream in zip(batches, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(runner(x=x))
    torch.cuda.synchronize()
    assert [result.tolist() for result in results] == [[16] * 4, [9] * 3, [25] * 5]


@pytest.mark.gpu
def test_the_sizes_share_one_pool():
    def step(x, live_tokens):
        return x + x.new_ones(2**26).amax()

    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    runner = GraphRunner(step, {"x": torch.ones(1, device="cuda")}, 16)
    torch.cuda.empty_cache()
    assert 2**27 < torch.cuda.memory_reserved() - before < 2**29
    assert runner(x=torch.ones(3, device="cuda")).tolist() == [2, 2, 2]


@pytest.mark.gpu
def test_a_function_that_cannot_be_captured_leaves_cuda_usable():
    def step(x, live_tokens):
        return x * (live_tokens.item() if len(x) == 2 else 1)

    with pytest.raises(CaptureError, match=r"ran at 2 rows, but it cannot be captured .* is_capturing"):
        GraphRunner(step, {"x": torch.ones(1, device="cuda")}, [2, 4])
    assert (is_capturing(), gc.isenabled(), torch.cuda.current_stream()) == (False, True, torch.cuda.default_stream())
    x = torch.randn(3, 3, device="cuda")
    assert torch.equal(doubler("cuda")(x=x), 2 * x)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    runner = doubler("cuda:1")
    assert all((runner(x=torch.ones(rows, 3, device="cuda:1")) == 2).all() for rows in (3, 5))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"x": torch.ones(2, 1), "y": torch.ones(2)}, r"x has shape \[2, 1\] but must have \[rows, 3\]"),
        ({"x": torch.ones(9, 3).half(), "y": torch.ones(9)}, "x is torch.float16 but must be torch.float32"),
        ({"x": torch.ones(2, 3), "y": torch.ones(2, device="meta")}, "y is on meta but the runner is on cpu"),
        ({"x": torch.ones(2, 3), "y": torch.ones(1)}, "x has 2 and y has 1"),
        ({"x": torch.ones(2, 3), "y": torch.ones(())}, "y has no dimensions"),
        ({"x": torch.ones(2, 3), "y": [1, 2]}, "y is list but must be a tensor"),
        ({"x": torch.ones(2, 3)}, r"the inputs are \['x'\] but must be \['x', 'y'\]"),
    ],
)
def test_a_wrong_call_is_refused(inputs, said):
    good = {"x": torch.ones(1, 3), "y": torch.ones(1)}
    runner = GraphRunner(lambda x, y, live_tokens: x + y[:, None], good, [2])
    with pytest.raises((TypeError, ValueError), match=said):
        runner(**inputs)
    assert runner(**good).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"function": None}, "function is NoneType"),
        ({"function": lambda x, live_tokens: x.add_(1)}, "writes to x"),
        ({"function": lambda x, live_tokens: (x, len(x))}, r"result\[1\] is int, which a replay would not update"),
        ({"function": lambda x, live_tokens: x.repeat(2)}, r"result has shape \[8\] at 4 rows and \[4\] at 2"),
        ({"function": lambda x, live_tokens: x.outer(x)}, r"result has shape \[4, 4\]"),
        ({"function": lambda x, live_tokens: list(x)}, "nested in one way at 4 rows"),
        ({"function": lambda x, live_tokens: x.to("meta")}, "result is on meta"),
        ({"function": lambda x, live_tokens: doubler("cpu")}, "cannot be used inside a capture"),
        ({"examples": torch.ones(1)}, "must be a dict"),
        ({"examples": {}}, "needs an input"),
        ({"examples": {"x": torch.ones(1, device="meta")}}, "must be on a CPU or a CUDA GPU"),
        ({"sizes": [0, 4]}, "a size in sizes is 0"),
        ({"sizes": 2.5}, "sizes is float"),
        ({"padding": {"y": 1}}, "padding has y"),
        ({"padding": {"x": math.nan}}, "torch.int32 cannot hold"),
        ({"padding": {"x": 0.5}}, "torch.int32 cannot hold"),
        ({"policy": GraphPolicy(True, True)}, "phase is None"),
        ({"policy": True, "phase": "decode"}, "policy is bool"),
    ],
)
def test_a_wrong_runner_is_refused(changes, said):
    arguments = {"function": double, "examples": {"x": torch.ones(1, dtype=torch.int32)}, "sizes": [2, 4]}
    with pytest.raises((TypeError, ValueError, RuntimeError), match=said):
        GraphRunner(**arguments | changes)
    assert not is_capturing()


@kernels
def test_a_write_to_an_input_by_one_of_our_kernels_is_refused(backend, device):
    def step(logits, bitmask, live_tokens):
        sk.apply_bitmask(logits, bitmask, backend=backend)

    examples = {"logits": torch.ones(2, 32, device=device), "bitmask": torch.ones(2, 1, device=device).int()}
    for _ in range(2):  # the second time, every call comes from the launch cache
        with pytest.raises(ValueError, match="writes to logits"):
            GraphRunner(step, examples, [2])


def _waits(x):
    x.sum().item()


def _hides_its_wait(x):
    with contextlib.suppress(RuntimeError):
        x.sum().item()


def _leaves_a_stream_running(x):
    (other := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x.add_(1)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [_waits, _hides_its_wait, _leaves_a_stream_running, lambda x: 1 / 0])
def test_a_failed_capture_leaves_its_pool_usable_and_keeps_no_memory(fault):
    x = torch.ones(4, device="cuda")
    owner, _ = capture(lambda: x + 1)

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved()
    for _ in range(3):
        with pytest.raises(CaptureError):
            capture(lambda: fault(torch.ones(2**27, device="cuda")))
    assert reserved() - before < 2**25
    with pytest.raises(CaptureError):
        capture(lambda: fault(x), pool=owner.pool())
    graph, result = capture(lambda: 2 * x + torch.rand(4, device="cuda"), pool=owner.pool())
    graph.replay()
    assert result.floor().tolist() == [2] * 4
    assert torch.rand(2, device="cuda").unique().numel() == 2


@pytest.mark.gpu
def test_no_other_stream_is_the_one_being_captured():
    x, count, captured_on = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda"), []
    others = [torch.cuda.Stream() for _ in range(32)]  # all that torch has

    def other_work():
        for stream in others:
            with torch.cuda.stream(stream):
                count.add_(1)
                stream.synchronize()

    def step(x, live_tokens):
        if torch.cuda.is_current_stream_capturing():
            captured_on.append(torch.cuda.current_stream().cuda_stream)
            threads.submit(other_work).result()
        return x + 1

    with ThreadPoolExecutor(1) as threads:
        torch.cuda.synchronize()
        runners = [GraphRunner(step, {"x": x}, [1]) for _ in range(34)]
        assert [runner(x=x).item() for runner in runners] == [2] * 34
        assert (len(set(captured_on)), count.item()) == (34, 34 * 32)
        del runners
        gc.collect()
        known = {stream.cuda_stream for stream in _streams._unused[x.device.index]}
        GraphRunner(step, {"x": x}, [1])
    assert captured_on[-1] in known >= set(captured_on[:34])

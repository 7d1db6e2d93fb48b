"""The timer's arithmetic, on a made-up GPU whose kernels take the times that the test gives them."""

import functools
import types

import pytest
import torch

import workbench as wb
from workbench.timing import GraphTimer, Timer, _bench, _graph_timer


@pytest.fixture
def gpu(monkeypatch):
    gpu = types.SimpleNamespace(now=0.0, last=None, captured=None)

    def run(name, us, overlap=0.0, **_):
        if gpu.captured is not None:
            gpu.captured.append(functools.partial(run, name, us, overlap))
        else:
            gpu.now, gpu.last = gpu.now + us - overlap * (gpu.last == name), name

    def capture(work, pool=None):
        gpu.captured = kernels = [functools.partial(run, "start of the replay", 3)]
        results, gpu.captured = work(), None
        return types.SimpleNamespace(replay=lambda: [kernel() for kernel in kernels]), results

    class Event:
        def __init__(self, **_):
            self.synchronize = lambda: None

        def record(self):
            self.us = gpu.now

        def elapsed_time(self, end):
            return (end.us - self.us) / 1000

    gpu.run, scratch = run, types.SimpleNamespace(neg_=lambda: run("neutral", 1), sum=lambda: None)
    monkeypatch.setattr(_graph_timer, "capture", capture)
    monkeypatch.setattr(_graph_timer, "keep_gpu_busy", lambda **_: None)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**36, 2**36))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: types.SimpleNamespace(L2_cache_size=1))
    for name in ("ones", "zeros"):
        monkeypatch.setattr(torch, name, lambda *_, **__: scratch)
    return gpu


@pytest.mark.no_gpu
@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_nothing_is_timed_on_the_inputs_that_a_peer_has_overwritten(gpu, monkeypatch, cache):
    """A call takes 1 us for each positive element. The producer writes the values that it first saw, as ours do."""
    first_seen = {}

    def kernel(work):
        return work() if gpu.captured is None else gpu.captured.append(work)

    def producer(x):
        values = first_seen.setdefault(x, x.clone())
        kernel(lambda: x.copy_(values))

    def counting(x):
        kernel(lambda: gpu.run("op", int((x > 0).sum())))
        return x + 1

    def masking(x):
        result = counting(x)
        kernel(lambda: x[1:].zero_())
        return result

    op = wb.op(inputs=lambda: {"x": torch.full((8,), 2.0)}, producer=producer, name="increment")(lambda x: x + 1)
    ours = op.impl(counting)
    peer = op.peer(masking, adapter=lambda peer, x: peer(x=x.clone()))
    monkeypatch.setattr(GraphTimer, "host_time", lambda *_: 1.0)
    monkeypatch.setattr(_bench, "count_flops", lambda *_: 0)
    timer = Timer([ours, peer])
    assert [timer.changed_by_peers({}, names) for names in (["counting"], ["counting", "masking"])] == [[], ["x"]]
    own, rival = timer.time({}, {"counting": 1, "masking": 2}, {}, 5, cache)
    for samples in (own.cold, own.warm, own.chain, rival.cold, rival.chain):
        assert samples == pytest.approx([8] * 5, abs=0.05)


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("producer_us", [None, 50])
def test_a_chain_counts_neither_its_other_kernels_nor_an_overlap_with_itself(gpu, cache, producer_us):
    producer = producer_us and functools.partial(gpu.run, "producer", producer_us)
    timer = GraphTimer(lambda _: {"x": torch.empty(4)}, cache, producer=producer)
    op = functools.partial(gpu.run, "op", 2, overlap=1)
    assert timer.sampler(op)() == pytest.approx(1.04)
    assert [timer.chain_sampler(op, 2, calls)() for calls in (None, 6)] == pytest.approx([2, 2])
    assert timer.chain_sampler(lambda x: None)() == 0.05


@pytest.mark.parametrize(("us", "calls"), [(2, 100), (190, 25), (10_000, 6)])
def test_a_slow_launcher_gets_fewer_calls_and_the_same_time(gpu, us, calls):
    timer, op = GraphTimer(lambda _: {"x": torch.empty(4)}, "cold"), functools.partial(gpu.run, "op", us)
    assert timer.calls_for(op) == calls
    assert timer.sampler(op, 3, timer.calls_for(op))() == pytest.approx(us, rel=0.02)


def test_a_producers_error_is_named_as_its_own(gpu):
    timer = GraphTimer(lambda _: {"x": torch.empty(4)}, "warm", producer=lambda: None)
    with pytest.raises(TypeError, match="Raised by the op's producer"):
        timer.chain_sampler(lambda x: None)

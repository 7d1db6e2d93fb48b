"""From the third call with the same call signature on, the launch cache only repeats the launches."""

import functools
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import serving_kernels as sk
from serving_kernels.runtime.dispatch import _backends, _launch_cache
from tests.serving_kernels.calls import CALLS, assert_as_reference, every_call, tensors
from tests.support import gpu_backends, repeating, shifted
from workbench.declaring import MarkedAllocations


@pytest.fixture
def chosen(monkeypatch):
    """The configs of the calls that missed the launch cache."""
    seen, choose = [], _backends.Backends._choose
    monkeypatch.setattr(_backends.Backends, "_choose", lambda *args: seen.append(choose(*args)) or seen[-1])
    sk.runtime.reload_tables()
    return seen


@repeating
@every_call
def test_a_cached_call_is_right_on_other_tensors(call, backend, device, chosen):
    for seed in range(4):
        assert_as_reference(functools.partial(call, backend=backend), call, seed, device)
    assert len(chosen) == 2


class Work(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.done = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs)
        if not func.is_view or result.storage_offset() != args[0].storage_offset():
            self.done.add(func.name())
        return result


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("tokens", [5, 70_000])
def test_ops_do_nothing_that_a_cached_call_would_skip(backend, tokens, monkeypatch):
    monkeypatch.setattr(sk.runtime.CudaKernel, "launch", lambda *args, **kwargs: None)
    monkeypatch.setattr("serving_kernels.runtime.triton.compile_launch", lambda *args: None)
    given = tensors(0, "meta", tokens)
    with sk.runtime.compile_only(), Work() as work:
        for call in CALLS.values():
            call(given, backend=backend)
    assert work.done == {"aten::new_empty"}


@repeating
def test_the_call_signature_covers_all_that_a_launcher_sees(backend, device):
    x = torch.randn(3, 2, 32, device=device)
    variants = [x, shifted(x, offset=1)[0], shifted(x, padding=1)[0], x[:2], x.half(), x.bfloat16()]
    for variant in variants * 3:
        for scale in (0.0, -0.0, 1, 2.5):
            got, expected = (sk.sum_reduce(variant, scale=scale, backend=b) for b in (backend, "reference"))
            assert torch.equal(got, expected)
            assert torch.equal(got.signbit(), expected.signbit())
    with pytest.raises(TypeError, match="scale is bool"):
        sk.sum_reduce(x, scale=True, backend=backend)


@repeating
def test_one_tensor_passed_twice_is_not_taken_for_two(backend, device):
    x, shared, out = (
        torch.ones(2, 2, 8, device=device),
        torch.ones(2, 8, device=device),
        torch.zeros(2, 8, device=device),
    )
    for target in (shared, shared, shared, out):
        assert sk.sum_reduce(x, shared=shared, out=target, backend=backend) is target
    assert (shared.unique().item(), out.unique().item()) == (7, 9)


@repeating
def test_a_cached_call_still_refuses_an_overlap_and_marks_what_it_writes(backend, device):
    memory = torch.ones(96, device=device)
    x = memory[:32].view(2, 2, 8)
    for _ in range(2):
        sk.sum_reduce(x, out=memory[32:48].view(2, 8), backend=backend)
    with pytest.raises(ValueError, match="out overlaps x"):
        sk.sum_reduce(x, out=memory[24:40].view(2, 8), backend=backend)

    for _ in range(3):
        out = torch.ones(2, 8, device=device, requires_grad=True).exp()
        sk.sum_reduce(x, out=out, backend=backend)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@repeating
def test_layouts_of_one_shape_each_keep_a_plan(backend, device, chosen):
    x = torch.randn(4, 2, 32, device=device)
    variants = [x, x.view(2, 4, 32).transpose(0, 1), x.half(), x.bfloat16()]
    for variant in variants * 4:
        assert torch.equal(sk.sum_reduce(variant, backend=backend), sk.sum_reduce(variant, backend="reference"))
    assert len(chosen) == 2 * len(variants)


@repeating
def test_a_tensor_passed_twice_is_cached_but_not_confused_with_a_view_of_it(backend, device, chosen):
    x, out = torch.ones(2, 2, 8, device=device), torch.zeros(2, 8, device=device)
    for _ in range(4):
        sk.sum_reduce(x, shared=out, out=out, backend=backend)
    assert (out.unique().item(), len(chosen)) == (8, 2)
    with pytest.raises(ValueError, match="shared has shape"):
        sk.sum_reduce(x, shared=out.view(4, 4), out=out, backend=backend)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    ],
)
def test_a_tensor_without_strides_raises_after_a_plain_one(convert):
    x = torch.ones(2, 2, 8)
    other = convert(x)
    for _ in range(3):
        sk.sum_reduce(x)
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            sk.sum_reduce(other)


@repeating
def test_listed_indices_and_single_rows_are_right_every_time(backend, device):
    for row in (0, 1) * 3:
        logits, bitmask = torch.zeros(2, 32, device=device), torch.full((2, 1), 4 << row, device=device).int()
        sk.apply_bitmask(logits, bitmask, indices=(row,), backend=backend)
        assert logits.isfinite().sum(1).tolist() == ([32, 1] if row else [1, 32])
        assert sk.masked_argmax(logits[row], bitmask[row], backend=backend).tolist() == 2 + row


@repeating
def test_plans_are_bounded_and_keep_no_tensor_alive(backend, device, monkeypatch):
    monkeypatch.setattr(_launch_cache, "_MAX_PLANS", 3)
    _launch_cache.plans.clear()
    for tokens in range(2, 9):
        x = torch.ones(tokens, 2, 8, device=device)
        alive = [weakref.ref(x), *(weakref.ref(sk.sum_reduce(x, backend=backend)) for _ in range(3))]
        del x
        assert [tensor() for tensor in alive] == [None] * 4
        assert 1 <= len(_launch_cache.plans) <= 3


@repeating
def test_reloaded_tables_reach_a_call_that_was_cached(backend, device, tables, chosen):
    x, config = torch.ones(2, 2, 8, device=device), {"THREADS": 32} if backend == "cuda" else {"BLOCK": 32}
    for _ in range(2):
        sk.sum_reduce(x, backend=backend)
    arch = f"sm_{_backends.capability(x.device)}"
    table = {"format": "kernel-workbench/tuned-table", "version": 1, "op": "sum_reduce", "arch": arch}
    (tables / "sum_reduce").mkdir(parents=True)
    entries = [{"case": {}, "backend": backend, "config": config}]
    (tables / "sum_reduce" / f"{arch}.json").write_text(json.dumps(table | {"entries": entries}))
    sk.runtime.reload_tables()
    sk.sum_reduce(x, backend=backend)
    assert chosen[1].config != chosen[2].config == config
    assert chosen[2].backend == backend


@gpu_backends
def test_threads_on_their_own_streams_share_the_plans(backend, device):
    def work(given):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000)  # a launch on another stream would not wait for the copy
            late = {name: tensor.clone() for name, tensor in given.items()}
            return [[CALLS[name](late, backend=backend) for name in names] for _ in range(100)]

    names, inputs = ["route", "align", "permute", "reduce", "argmax"], [tensors(seed, device) for seed in range(8)]
    expected = [[CALLS[name](given, backend=backend) for name in names] for given in inputs]
    torch.cuda.synchronize()
    sk.runtime.reload_tables()
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, inputs))
    torch.cuda.synchronize()
    for rounds, own in zip(results, expected, strict=True):
        torch.testing.assert_close(rounds, [own] * 100, rtol=0, atol=0)


@repeating
@every_call
def test_a_check_that_marks_allocations_does_not_keep_a_call_out_of_the_cache(call, backend, device, chosen):
    for _ in range(4):
        given = tensors(0, device)
        with MarkedAllocations():
            call(given, backend=backend)
    assert len(chosen) == 2

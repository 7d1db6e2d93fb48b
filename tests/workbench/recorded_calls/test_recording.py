import contextlib
import dataclasses
import enum
import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import serving_kernels as sk
import workbench as wb
from serving_kernels import runtime
from workbench.declaring import device


@pytest.fixture
def library(monkeypatch):
    """A module `library` whose function `f` takes anything, and a module `caller` that imported `f` from it."""
    modules = {name: types.ModuleType(name) for name in ("library", "caller")}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    exec("def f(x, y=None, **rest):\n    return x.add_(1)", vars(modules["library"]))
    exec("from library import f\ndef step(x):\n    return f(x)", vars(modules["caller"]))
    return modules["library"]


def test_values_are_those_before_the_call_and_imported_names_are_seen(library):
    original, x = library.f, torch.zeros(3)
    with wb.record_calls("library.f") as calls:
        kept_reference = library.f
        assert all(sys.modules["caller"].step(x) is x for _ in range(3))
    kept_reference(x)
    assert [call["x"].tolist() for call in calls] == [[0] * 3, [1] * 3, [2] * 3]
    assert x.tolist() == [4] * 3
    assert library.f is sys.modules["caller"].f is original
    assert repr(calls).startswith("3 calls of library.f: 1 signature, 3 samples kept")


def test_an_exception_restores_the_target_and_keeps_the_calls(library):
    original, layer = library.f, torch.nn.Linear(2, 2)

    def fail():
        with wb.record_calls("library.f") as calls, wb.record_calls(layer):
            seen.append(calls)
            library.f(torch.zeros(1))
            library.f(None)

    seen = []
    with pytest.raises(AttributeError, match="add_"):
        fail()
    assert library.f is sys.modules["caller"].f is original
    assert "__call__" not in vars(torch.nn.Linear)
    assert len(seen[0]) == 2


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    table: torch.Tensor
    mode: Mode


@pytest.mark.parametrize("through_a_file", [False, True])
def test_layouts_aliasing_and_other_arguments_survive(library, tmp_path, through_a_file):
    pool = torch.randn(1000, 24)
    qkv, zeros = pool[5:9], torch.zeros(4)
    q, k = qkv[:, 1:8], qkv[:, 8:16].view(torch.int32)
    plain = {"scale": float("inf"), "sizes": (1, [2]), "dtype": torch.bfloat16, "compute": tl.float16, "by": {3: "a"}}
    others = {"settings": Settings(torch.randn(2).to(torch.float8_e4m3fn), Mode.FAST), "cache": object()}
    before = q.clone()
    with wb.record_calls("library.f") as calls:
        library.f(q, k, same=q, a=zeros, b=zeros.clone(), wide=zeros[:1].expand(9), none=zeros[:0], **plain, **others)
    if through_a_file:
        calls.save(tmp_path / "calls.safetensors")
        loaded = wb.Calls.load(tmp_path / "calls.safetensors")
        assert repr(loaded) == repr(calls)
        calls = loaded
    (call,) = calls
    assert torch.equal(call["x"], before)
    assert torch.equal(call["y"], k)
    assert (call["x"].stride(), call["wide"].stride(), call["none"].shape) == ((24, 1), (0,), (0,))
    assert call["y"].data_ptr() - call["x"].data_ptr() == 28
    assert call["x"].data_ptr() % 16 == 4
    assert call["same"] is call["x"]
    assert call["a"].data_ptr() != call["b"].data_ptr()
    assert {name: call[name] for name in plain} == plain
    assert call["settings"].mode is Mode.FAST
    assert torch.equal(call["settings"].table.float(), others["settings"].table.float())
    assert calls.nbytes < 400  # not the whole pool
    assert "Not recorded: cache (object)" in repr(calls)


def test_weights_count_once_and_samples_span_the_run(library):
    weight = torch.randn(1000)
    with wb.record_calls("library.f", samples=4) as calls:
        for step in range(200):
            library.f(torch.full((1,), float(step)), weight.clone())
    assert (calls.count, len(calls), calls.nbytes) == (200, 4, 4000 + 4 * 4)
    assert max(call["x"].item() for call in calls) > 100


def test_the_limit_holds_prefers_new_signatures_and_is_reported(library):
    warning = pytest.warns(UserWarning, match=r"max_bytes=1,000\) left 1 of 3 signatures without values, and 1 with")
    with warning, wb.record_calls("library.f", max_bytes=1000) as calls:
        for size in [50] * 8 + [100, 300]:
            library.f(torch.randn(size))
            assert calls.nbytes <= 1000
    assert [len(call["x"]) for call in calls] == [50, 50, 50, 100]
    assert "0 (memory limit)" in repr(calls)


def test_recording_nothing_is_said(library, tmp_path):
    with pytest.warns(UserWarning, match="No call of library.f was recorded"), wb.record_calls("library.f") as calls:
        pass
    assert repr(calls).startswith("No calls of library.f")
    for use in (lambda: calls.save(tmp_path / "x"), lambda: wb.check(wb.ops["permute"], tensors=calls)):
        with pytest.raises(ValueError, match=r"No call of library\.f"):
            use()


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (print, {}, "must be an nn.Module or its class"),
        ("torch.no_such_name", {}, "not a dotted name that can be imported"),
        ("torch.pi", {}, "must be an nn.Module"),
        ("torch.topk", {"samples": 0}, "samples is 0"),
        ("torch.topk", {"max_bytes": "1GB"}, "max_bytes is str"),
    ],
)
def test_bad_arguments(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message), wb.record_calls(target, **options):
        pass


def test_an_instance_a_class_a_method_and_torchs_own_functions():
    first, second, x = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.randn(1, 2)
    targets = [first, torch.nn.Linear, "torch.nn.Linear.forward", "torch.nn.functional.linear", "torch.ops.aten.neg"]
    with contextlib.ExitStack() as stack:
        recorded = [stack.enter_context(wb.record_calls(target)) for target in [*targets, "torch.empty"]]
        y = second(first(x))
        assert torch.equal(torch.ops.aten.neg(x), torch.ops.aten.neg.default(x))
        torch.empty(1)
    assert torch.equal(y, second(first(x)))
    assert y.requires_grad
    assert [calls.count for calls in recorded] == [1, 2, 2, 2, 1, 1]
    names = [list(next(iter(calls))) for calls in recorded[:4]]
    assert names == [["input"]] * 3 + [["arg0", "arg1", "arg2"]]


@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=["n"], restore_value=["x"])
@triton.jit
def double(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


def test_a_kernel_under_heuristics_and_autotune_is_seen_once_per_launch():
    x = torch.ones(5, device=device())
    with wb.record_calls(double) as calls, runtime.interpret():
        double[(1,)](x, 5)
        double[(1,)](x, n=5)
    assert x.tolist() == [4] * 5
    assert [(call["x"][0].item(), call["n"]) for call in calls] == [(1, 5), (2, 5)]
    assert "run" not in vars(double)


def test_damaged_and_foreign_files_are_refused(library, tmp_path):
    with wb.record_calls("library.f") as calls:
        library.f(torch.zeros(4), sk.PostProcess())
    calls.save(path := tmp_path / "calls.safetensors")
    with safe_open(path, "pt") as file:
        metadata, data = file.metadata(), {name: values.clone() for name, values in load_file(path).items()}
    assert (metadata["format"], metadata["version"]) == ("kernel-workbench/recorded-calls", "1")
    for tensors, changes, message in [
        (data, {"version": "2"}, "has version 2"),
        (data, {"format": "pt"}, "holds plain tensors"),
        (data, {"calls": "{}"}, "is damaged"),
        (data, {"calls": metadata["calls"].replace('"shape": [4]', '"shape": [5]')}, "x reaches past"),
        (data, {"calls": metadata["calls"].replace("serving_kernels.", "absent.")}, "import or define that class"),
        ({name: values + 1 for name, values in data.items()}, {}, "do not match their checksums"),
    ]:
        save_file(tensors, path, metadata | changes)
        with pytest.raises(ValueError, match=message):
            wb.Calls.load(path)


@pytest.mark.gpu
def test_a_captured_call_is_counted_and_the_graph_still_works(library):
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    warning = pytest.warns(UserWarning, match="1 of 2 calls came during CUDA graph capture")
    with warning, wb.record_calls("library.f") as calls:
        library.f(x)
        with torch.cuda.graph(graph):
            library.f(x)
        graph.replay()
    assert x.tolist() == [2] * 4
    assert [call["x"].tolist() for call in calls] == [[0] * 4]

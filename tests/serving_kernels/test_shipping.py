"""What `shipped_op` gives an op. Each built-in op is found through its declaration, so none is listed here."""

import functools
import importlib
import inspect
import pickle
import sys
import textwrap
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import serving_kernels as sk
import workbench as wb
from serving_kernels.runtime.dispatch import Backends, shipped_op
from tests.serving_kernels.calls import assert_as_reference, every_call, tensors
from tests.support import DEVICE, repeating
from workbench.checking import Expectation
from workbench.common import map_tensors, tensors_in
from workbench.declaring import make_inputs

every_op = pytest.mark.parametrize("op", wb.ops.values(), ids=wb.ops)

TRACERS = {
    "real": lambda f, *args: make_fx(f)(*args),
    "fake": lambda f, *args: make_fx(f, tracing_mode="fake")(*args),
    "symbolic": lambda f, *args: make_fx(f, tracing_mode="symbolic")(*args),
    "pre-dispatch": lambda f, *args: make_fx(f, pre_dispatch=True)(*args),
}


def as_function_of_tensors(op, inputs):
    def call(given):
        return op["auto"].function(**map_tensors(lambda path, _: given[path], inputs))

    return call


def assert_right(op, case, run, seed):
    inputs = make_inputs(op, case, seed)
    expected = Expectation(op, make_inputs(op, case, seed))
    expected.verify(expected.outputs(inputs, run(tensors_in(inputs))))


@every_op
@pytest.mark.parametrize("tracer", ["fake", "compile"])
def test_a_traced_graph_holds_the_op_and_is_right_on_other_data(op, tracer):
    torch.compiler.reset()
    example = make_inputs(op, case := op.checks[1])
    call = as_function_of_tensors(op, example)
    graph = TRACERS["fake"](call, tensors_in(example))
    assert "torch.ops.serving_kernels" in graph.code
    assert_right(op, case, graph if tracer == "fake" else torch.compile(graph, fullgraph=True, backend="aot_eager"), 1)


@every_op
@pytest.mark.gpu
def test_the_launch_cache_takes_the_third_call(op, monkeypatch):
    runs, run = [], Backends.run
    monkeypatch.setattr(Backends, "run", lambda *args: runs.append(args[0].op) or run(*args))
    sk.runtime.reload_tables()
    call = as_function_of_tensors(op, make_inputs(op, op.cases[0]))
    for seed in range(4):
        assert_right(op, op.cases[0], call, seed)
    assert runs.count(op.name) == 2  # a launcher may call other ops


@repeating
@every_call
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_call_that_is_already_cached_is_still_traced(tracer, call, backend, device):
    for _ in range(3):
        call(tensors(0, device), backend=backend)
    graph = TRACERS[tracer](lambda given: call(given, backend=backend), tensors(0, device))
    assert "torch.ops.serving_kernels" in graph.code
    assert_as_reference(graph, call, 1, device)


@repeating
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_and_tensor_subclasses_see_the_op(backend, device):
    def reduce(x):
        return sk.sum_reduce(x, backend=backend)

    x = torch.ones(2, 3, 8, device=device)
    for _ in range(3):
        reduce(x)
    assert torch.jit.trace(reduce, x)(2 * x).unique().tolist() == [6]
    both = reduce(TwoTensor(x, 2 * x))
    assert (both.a.unique().item(), both.b.unique().item()) == (3, 6)
    assert make_fx(torch.func.functionalize(reduce))(x)(2 * x).unique().tolist() == [6]


def test_the_reference_of_an_op_that_writes_can_be_functionalized():
    logits = torch.randn(3, 8)
    assert torch.equal(torch.func.functionalize(sk.topk_route)(logits, 2).ids, sk.topk_route(logits, 2).ids)


def test_a_strided_output_compiles_without_a_graph_break():
    def into_columns(x, buffer):
        sk.sum_reduce(x, out=buffer[:, :8])

    compiled = torch.compile(into_columns, fullgraph=True, backend="aot_eager")
    compiled(torch.ones(2, 3, 8, device=DEVICE), buffer := torch.zeros(2, 16, device=DEVICE))
    assert buffer.tolist() == [[3] * 8 + [0] * 8] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: sk.topk_route(x, 2, shared_experts=1),
        lambda x, ids: sk.topk_postprocess(x, ids),
        lambda x, ids: sk.topk_postprocess(x, ids, None),
    ],
)
def test_a_traced_call_refuses_what_an_eager_one_does(call):
    for run in (call, make_fx(call, tracing_mode="fake")):
        with pytest.raises(TypeError):
            run(torch.ones(2, 4), torch.zeros(2, 4, dtype=torch.int32))


def test_a_result_that_tracing_would_change_is_refused():
    def add_to(x: torch.Tensor, total: torch.Tensor | None = None, *, scale: float = 1.0, n: int) -> torch.Tensor:
        return x + 1

    def double(x: torch.Tensor) -> torch.Tensor:
        return x.mul_(2)

    x, ship = torch.ones(2), functools.partial(shipped_op, table_case=dict, untuned="triton")
    with mock.patch("serving_kernels.runtime.dispatch._shipping.Backends"):
        optional, required = ship(writes="total")(add_to), ship(writes="x")(double)
    with pytest.raises(TypeError, match="writes total and so must return it"):
        make_fx(lambda x, total: optional(x, total, n=1))(x, x.clone())
    with pytest.raises(TypeError, match="writes x and so must not return it"):
        make_fx(lambda x: required(x))(x)


def test_an_op_is_an_ordinary_function():
    assert inspect.getfullargspec(sk.topk_route).args[:2] == ["logits", "top_k"]
    assert pickle.loads(pickle.dumps(sk.topk_route)) is sk.topk_route
    assert list(inspect.signature(sk.masked_argmax).parameters) == ["logits", "bitmask", "vocab_size", "backend"]
    x = torch.ones(1, 2, 4, device=DEVICE)
    assert sk.sum_reduce(x=x, scale=np.float32(2)).tolist() == [[4] * 4]
    for args, kwargs in [((), {}), ((x, 2.0), {}), ((x,), {"x": x}), ((x,), {"scael": 2.0})]:
        with pytest.raises(TypeError, match="argument"):
            sk.sum_reduce(*args, **kwargs)


def test_every_op_can_be_compiled_directly_in_one_process():
    """Dynamo counts recompilations by code object, and gives up after eight."""
    torch.compiler.reset()
    given = tensors(0, DEVICE)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for op, *args in [
            (sk.sum_reduce, given["x"].to(dtype)),
            (sk.topk_route, given["logits"].to(dtype), 2),
            (sk.masked_argmax, given["scores"].to(dtype), given["bitmask"]),
            (sk.permute, given["out"].to(dtype), given["ids"], 8),
        ]:
            torch.testing.assert_close(torch.compile(op, fullgraph=True, backend="eager")(*args), op(*args))


TOY = """
import torch
from serving_kernels.runtime.dispatch import shipped_op

@shipped_op(table_case=lambda x: {}, untuned="cuda", empty=torch.empty_like)
def toy(x: torch.Tensor, *, backend: str = "auto") -> torch.Tensor:
    return toy.backends.run(backend, x)
"""
TOY_LAUNCHER = """
import torch
import serving_kernels as sk

KERNEL = sk.runtime.CudaKernel(
    '#include "runtime/cuda/intrinsics.cuh"\\n'
    'extern "C" __global__ void add(const float* x, const float* y, float* out) {{'
    '  out[threadIdx.x] = x[threadIdx.x] + y[threadIdx.x]; }}',
    "add",
    headers={{"runtime/cuda/intrinsics.cuh": ""}},
)
calls, kept = [], {{}}

def toy(x):
    calls.append(1)
    out = torch.empty(4, device=x.device)
{body}
    return out
"""
# Each gives twice the even elements of its input, and says whether the launch cache may take it.
LAUNCHERS = {
    "copy": ("x = x[::2].contiguous()\nKERNEL.launch(1, 4, x, x, out)", False),
    "torch op afterwards": ("KERNEL.launch(1, 4, x, x, out)\nout.copy_(2 * x[::2])", False),
    "zeroed scratch": ("KERNEL.launch(1, 4, 2 * x[::2], torch.zeros_like(out), out)", False),
    "branch on a value": ("KERNEL.launch(1, 4, x, x, out)\nif x[0] != x[1]: out.copy_(2 * x[::2])", False),
    "another op": ("y = sk.sum_reduce(x.view(4, 2, 1)[:, :1], backend='cuda')\nKERNEL.launch(1, 4, y, y, out)", True),
}


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def imported(body, kernels=""):
        (tmp_path / "toy").mkdir()
        (tmp_path / "toy" / "__init__.py").write_text(TOY)
        (tmp_path / "toy" / "cuda_impl.py").write_text(
            kernels + TOY_LAUNCHER.format(body=textwrap.indent(body, "    "))
        )
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("toy").toy, importlib.import_module("toy.cuda_impl")

    yield imported
    del sys.modules["toy"], sys.modules["toy.cuda_impl"]


on_cuda_kernels = pytest.mark.parametrize(
    "device", [pytest.param(DEVICE, marks=pytest.mark.emulated if DEVICE == "cpu" else ())]
)


@on_cuda_kernels
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("body", "is_cached"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_a_launcher_that_does_more_than_launch_is_right_every_time(body, is_cached, mode, device, ship):
    toy, launcher = ship(body)
    with mode():
        for _ in range(3):
            sk.sum_reduce(torch.ones(8, device=device).view(4, 2, 1)[:, :1], backend="cuda")
        for _ in range(5):
            x = torch.randn(8, device=device)
            assert torch.equal(toy(x), 2 * x[::2])
    assert len(launcher.calls) == (2 if is_cached else 5)


@on_cuda_kernels
def test_a_tensor_that_the_launcher_keeps_is_not_taken_for_an_allocation(device, ship):
    toy, launcher = ship("KERNEL.launch(1, 4, x, kept['bias'], out)")
    launcher.kept["bias"] = torch.arange(4.0, device=device)
    for start in range(5):
        assert toy(torch.full((4,), float(start), device=device)).tolist() == list(range(start, start + 4))


def test_annotations_give_the_type_and_device_checks():
    x, ids = torch.ones(2, 8), torch.zeros(2, 2, dtype=torch.int32)
    for call, error, said in [
        (lambda: sk.permute([1.0], ids, 4), TypeError, "hidden is list but must be a tensor"),
        (lambda: sk.permute(x, ids, 4.0), TypeError, "num_experts is float but must be an integer"),
        (lambda: sk.permute(ids=ids.to("meta"), hidden=x, num_experts=4), ValueError, "ids is on meta"),
        (lambda: sk.topk_route(x, 2, post={}), TypeError, "post is dict but must be a PostProcess"),
        (lambda: sk.topk_route(x, 2, post=sk.PostProcess(load=ids[0].to("meta"))), ValueError, "post.load is on meta"),
    ]:
        with pytest.raises(error, match=said):
            call()


@on_cuda_kernels
def test_a_view_that_starts_at_another_argument_is_not_taken_for_it(device, ship):
    toy, launcher = ship("KERNEL.launch(1, 4, x[4:], x[4:], out)")
    for _ in range(4):
        x = torch.randn(8, device=device)
        assert torch.equal(toy(x), 2 * x[4:])
    assert len(launcher.calls) == 4


TRITON_LAUNCHER = """
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=[])
@triton.jit
def doubled(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i))

@triton.jit
def through_descriptor(x, out):
    tl.store(out + tl.arange(0, 4), 2 * tl.sum(tl.reshape(x.load([0, 0]), [8, 4]), 0))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "rows", "calls"),
    [
        ("doubled[lambda meta: (4 // meta['BLOCK'],)](x, out)", 1, 2),
        ("through_descriptor[(1,)](TensorDescriptor.from_tensor(x, [1, 32]), out)", 8, 5),
    ],
)
def test_any_launcher_may_start_triton_kernels(body, rows, calls, ship):
    toy, launcher = ship(body, TRITON_LAUNCHER)
    for x in [torch.randint(9, (1, 32), device="cuda").float() for _ in range(5)]:
        assert torch.equal(toy(x), 2 * x.view(8, 4)[:rows].sum(0))
    assert len(launcher.calls) == calls

"""`torch.ops.serving_kernels` and `torch.compile`."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import serving_kernels as sk
from tests.serving_kernels.calls import CALLS, assert_as_reference, every_call, tensors
from tests.support import DEVICE

POST = (
    "SymInt? physical_experts=None, Tensor? to_physical=None, Tensor? replica_counts=None, Tensor? live_tokens=None, "
    "SymInt shared_experts=0, float shared_weight=1., SymInt? ep_rank=None, SymInt? ep_size=None, "
    "Tensor(a{}!)? load=None"
)
REDUCE = "Tensor x, float scale=1., Tensor? weights=None, Tensor? ids=None, Tensor? rows=None, Tensor? shared=None"
THREE = "(Tensor, Tensor, Tensor)"
SCHEMAS = {
    "align_blocks": ("Tensor ids, SymInt num_experts, SymInt block_size", THREE),
    "apply_bitmask": (
        'Tensor(a0!) logits, Tensor bitmask, SymInt? vocab_size=None, Tensor? indices=None, str tail="mask"',
        "()",
    ),
    "masked_argmax": ("Tensor logits, Tensor bitmask, SymInt? vocab_size=None", "Tensor"),
    "permute": ("Tensor hidden, Tensor ids, SymInt num_experts", THREE),
    "sum_reduce": (REDUCE, "Tensor"),
    "sum_reduce_into": (f"Tensor(a0!) out, {REDUCE}", "()"),
    "topk_postprocess": (f"Tensor weights, Tensor ids, {POST.format(10)}", THREE),
    "topk_route": (
        'Tensor logits, SymInt top_k, str scoring="softmax", Tensor? bias=None, SymInt groups=1, SymInt top_groups=1, '
        f"bool renormalize=True, float scale=1., float softcap=0., {POST.format(17)}",
        THREE,
    ),
}


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def test_the_released_schemas_stay():
    for name, (arguments, results) in SCHEMAS.items():
        schema = getattr(torch.ops.serving_kernels, name).default._schema
        assert str(schema) == f'serving_kernels::{name}({arguments}, str backend="auto") -> {results}'


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "serving_kernels":
            self.seen.append((func, args, kwargs))
        return func(*args, **kwargs)


@every_call
def test_opcheck(call, monkeypatch):
    with monkeypatch.context() as patch, OurCalls() as calls:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        call(tensors(0, DEVICE))
    (arguments,) = calls.seen
    assert set(torch.library.opcheck(*arguments).values()) == {"SUCCESS"}


def everything(t, **options):
    return [call(t, **options) for call in CALLS.values()]


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_whole_graph_serves_every_batch_size(compiler):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=compiler)
    assert_as_reference(compiled, everything, 0, DEVICE)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (3, 11):
            assert_as_reference(compiled, everything, tokens, DEVICE, tokens)


def test_a_post_made_outside_and_a_list_of_indices_compile():
    def step(t, post, backend="auto"):
        sk.apply_bitmask(t["scores"], t["bitmask"], indices=[3, 0], backend=backend)
        return sk.topk_route(t["logits"], 2, post=post, backend=backend)

    def with_post(function, t, **options):
        return function(t, sk.PostProcess(load=t["load"]), **options)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_as_reference(functools.partial(with_post, compiled), functools.partial(with_post, step), 0, DEVICE)


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda x: sk.topk_route(x, 9), "top_k is 9"),
        (lambda x: sk.topk_route(x, 2, post=sk.PostProcess(shared_experts=-1)), "shared_experts is -1"),
    ],
)
def test_a_bad_argument_is_named_while_compiling(step, said):
    with pytest.raises(Exception, match=said):
        torch.compile(step, fullgraph=True, backend="eager")(torch.zeros(3, 8, device=DEVICE))


def test_numpy_numbers_work_outside_the_graph():
    top_k, scale = np.int64(2), np.float32(2.5)

    def step(logits, x):
        post = sk.PostProcess(shared_experts=top_k, shared_weight=scale)
        return sk.topk_route(logits, top_k, post=post), sk.sum_reduce(x, scale=scale)

    given = tensors(0, DEVICE)
    arguments = given["logits"], given["x"]
    torch.testing.assert_close(torch.compile(step, backend="eager")(*arguments), step(*arguments))


def test_the_op_is_right_when_the_compiler_gives_out_the_memory_of_an_input():
    x, rows = torch.arange(4.0, device=DEVICE).view(2, 2), torch.tensor([[1], [0]], device=DEVICE)
    torch.ops.serving_kernels.sum_reduce_into(x, x, rows=rows)
    assert x.tolist() == [[2, 3], [0, 1]]


def test_no_gradient_is_recorded():
    assert not torch.ops.serving_kernels.sum_reduce(
        torch.ones(1, 2, 3, device=DEVICE, requires_grad=True)
    ).requires_grad

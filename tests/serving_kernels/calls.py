"""Calls with the optional arguments that the declared cases leave out. test_shipping.py covers every op."""

import pytest
import torch

import serving_kernels as sk


def post_of(t):
    return sk.PostProcess(8, t["to_physical"], live_tokens=t["live"], shared_experts=1, load=t["load"])


CALLS = {
    "route": lambda t, **o: sk.topk_route(t["logits"], 2, **o),
    "route and post": lambda t, **o: sk.topk_route(
        t["logits"], 2, scoring="sigmoid", bias=t["bias"], groups=2, scale=2.5, post=post_of(t), **o
    ),
    "route and share": lambda t, **o: sk.topk_route(t["logits"], 2, post=sk.PostProcess(shared_experts=1), **o),
    "route into": lambda t, **o: sk.topk_route(t["logits"], 2, out=(t["weights"], t["ids"]), **o),
    "postprocess": lambda t, **o: sk.topk_postprocess(t["weights"], t["ids"], post_of(t), **o),
    "align": lambda t, **o: sk.align_blocks(t["ids"], 8, 4, **o),
    "permute": lambda t, **o: sk.permute(t["out"], t["ids"], 8, **o),
    "reduce": lambda t, **o: sk.sum_reduce(t["x"], scale=0.5, **o),
    "reduce into": lambda t, **o: sk.sum_reduce(t["x"], out=t["out"], **o),
    "reduce onto": lambda t, **o: sk.sum_reduce(t["x"], weights=t["weights"], shared=t["out"], out=t["out"], **o),
    "mask": lambda t, **o: sk.apply_bitmask(t["scores"], t["bitmask"], **o),
    "mask some": lambda t, **o: sk.apply_bitmask(
        t["scores"], t["bitmask"], vocab_size=33, indices=t["live"], tail="keep", **o
    ),
    "argmax": lambda t, **o: sk.masked_argmax(t["scores"], t["bitmask"], **o),
}

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def tensors(seed, device, tokens=5):
    torch.manual_seed(seed)
    made = {
        "logits": torch.randn(tokens, 8),
        "bias": torch.randn(8),
        "weights": torch.rand(tokens, 2),
        "ids": torch.rand(tokens, 8).topk(2).indices.int(),
        "to_physical": torch.randperm(8),
        "live": torch.tensor([1 + seed % 3]),
        "load": torch.randint(9, (8,)),
        "x": torch.randn(tokens, 2, 24),
        "out": torch.randn(tokens, 24),
        "scores": torch.randn(tokens, 40),
        "bitmask": torch.randint(-(2**31), 2**31, (tokens, 2), dtype=torch.int32),
    }
    return {name: tensor.to(device) for name, tensor in made.items()}


def assert_as_reference(run, call, seed, device, tokens=5):
    """The results, and every tensor afterwards."""
    ours, theirs = tensors(seed, device, tokens), tensors(seed, device, tokens)
    got, expected = run(ours), call(theirs, backend="reference")
    assert type(got) is type(expected)
    torch.testing.assert_close((got, ours), (expected, theirs))

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import serving_kernels as sk
from tests.support import FLOATS, backends, gpu_backends, shifted

INF, NAN = math.inf, math.nan


@backends
@pytest.mark.parametrize(
    ("logits", "word", "expected"),
    [
        pytest.param([9, 1, 2, 8], 0b0110, 2, id="a banned token never wins"),
        pytest.param([-3, -1, -7, 0], 0b0111, 1, id="negative logits"),
        pytest.param([5, 5, 5, 5], 0b1100, 2, id="the lowest id wins a tie"),
        pytest.param([-1, -0.0, 0.0, -1], 0b1111, 1, id="the two zeros tie"),
        pytest.param([1, 2, 3, 4], 0, -1, id="nothing is allowed"),
        pytest.param([1, 2, 3, 4], -16, -1, id="only bits past the row are set"),
        pytest.param([-INF] * 4, 0b1010, 1, id="every allowed logit is -inf"),
        pytest.param([NAN, 1, INF, 2], 0b1010, 3, id="banned values may be anything"),
        pytest.param([INF, -NAN, NAN, 0], 0b1111, 1, id="an allowed NaN is the largest"),
    ],
)
def test_by_hand(backend, device, logits, word, expected):
    logits = torch.tensor(logits, dtype=torch.bfloat16, device=device)
    token = sk.masked_argmax(logits, torch.tensor([word], dtype=torch.int32, device=device), backend=backend)
    assert (token.tolist(), token.dtype) == (expected, torch.int64)


@backends
def test_columns_past_the_vocabulary_are_never_selected(backend, device):
    logits, mask = torch.arange(70.0, device=device)[None], torch.full((1, 2), -1, dtype=torch.int32, device=device)
    tokens = [sk.masked_argmax(logits, mask, vocab_size=size, backend=backend).tolist() for size in (None, 50, 0)]
    assert tokens == [[63], [49], [-1]]
    assert sk.masked_argmax(logits[:0], mask[:0], backend=backend).shape == (0,)


@backends
@settings(max_examples=12)
@given(st.sampled_from([33, 4096, 20_011]), st.sampled_from(FLOATS), st.sampled_from([0, 0, 3]), st.integers(0, 17))
def test_equals_masking_and_then_argmax(backend, device, width, dtype, padding, offset):
    logits, _ = shifted(torch.randn(4, width, device=device).round().to(dtype), padding, offset, fill=99)
    mask = torch.randint(-(2**31), 2**31, (4, -(-width // 32)), dtype=torch.int32, device=device)
    mask[0, 0], mask[1, :-1], mask[1, -1], mask[2], mask[3] = 1, 0, -1, -1, -1
    logits[2, 0], logits[3, -1] = 9, 9
    before, masked = logits.clone(), logits.clone()
    sk.apply_bitmask(masked, mask, backend="reference")
    assert torch.equal(sk.masked_argmax(logits, shifted(mask, 1)[0], backend=backend), masked.argmax(1))
    assert torch.equal(logits, before)


@gpu_backends
def test_more_rows_than_a_grid_axis_and_offsets_past_32_bits(backend, device):
    logits = torch.empty(70_000, 32_768, dtype=torch.bfloat16, device=device)[:, :32].zero_()
    logits[-1, 2] = 1
    mask = torch.full((70_000, 1), 6, dtype=torch.int32, device=device)
    assert sk.masked_argmax(logits, mask, backend=backend).tolist() == [1] * 69_999 + [2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bitmask": torch.zeros(2, 2, dtype=torch.int32)}, ValueError, "bitmask has 2 rows but logits has 3"),
        ({"bitmask": torch.zeros(3, 2)}, TypeError, "bitmask is torch.float32"),
        ({"vocab_size": 41}, ValueError, "vocab_size is 41 but must be 0 to 40"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sk.masked_argmax(**{"logits": torch.zeros(3, 40), "bitmask": torch.zeros(3, 2, dtype=torch.int32)} | change)

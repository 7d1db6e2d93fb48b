import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import serving_kernels as sk
from serving_kernels.grammar.bitmask import cuda_impl, triton_impl
from tests.support import FLOATS, backends, gpu_backends, kernels, shifted
from workbench.common import bits


def allowed(shape, words, device, backend, dtype=torch.float32, **options):
    logits = torch.zeros(shape, dtype=dtype, device=device)
    assert (
        sk.apply_bitmask(logits, torch.tensor(words, dtype=torch.int32, device=device), backend=backend, **options)
        is None
    )
    assert set(logits.unique().tolist()) <= {0, -math.inf}
    return [row.isfinite().nonzero().flatten().tolist() for row in torch.atleast_2d(logits)]


@backends
@pytest.mark.parametrize("dtype", FLOATS)
def test_bit_order_and_the_sign_bit(backend, device, dtype):
    assert allowed((2, 64), [[5, -(2**31)], [0, 1]], device, backend, dtype) == [[0, 2, 63], [32]]


@backends
def test_logits_wider_than_the_vocabulary(backend, device):
    assert allowed((1, 70), [[8, -(2**20)]], device, backend, vocab_size=50) == [[3]]
    assert allowed((1, 70), [[8, 0]], device, backend) == [[3]]
    assert allowed((1, 53), [[8, 0]], device, backend, vocab_size=50, tail="keep") == [[3, 50, 51, 52]]


@backends
def test_a_wider_mask_writes_nothing_past_the_row(backend, device):
    logits, buffer = shifted(torch.zeros(2, 50, device=device), padding=46)
    sk.apply_bitmask(logits, torch.zeros(2, 3, dtype=torch.int32, device=device), backend=backend)
    assert int(buffer.isinf().sum()) == int(logits.isinf().sum()) == 100


@backends
def test_an_index_selects_the_same_row_of_logits_and_mask(backend, device):
    def rows(indices):
        return allowed((3, 32), [[1], [0], [4]], device, backend, indices=indices)

    free = list(range(32))
    assert rows([2, 0]) == [[0], free, [2]]
    assert rows([]) == [free] * 3
    assert rows(torch.tensor([3, -1, 2, 2**40], device=device)) == [free, free, [2]]


@backends
def test_one_dimension_is_one_row(backend, device):
    assert allowed((128,), [-1, -1, 0, 2], device, backend) == [[*range(64), 97]]


@backends
def test_no_rows(backend, device):
    logits = torch.zeros(0, 40, device=device)
    assert sk.apply_bitmask(logits, torch.zeros(0, 2, dtype=torch.int32, device=device), backend=backend) is None


@kernels
@given(
    st.sampled_from([33, 512, 1040, 1537]),
    st.sampled_from(FLOATS),
    st.sampled_from([0, 0, 3, 16]),
    st.integers(0, 17),
    st.booleans(),
    st.integers(0, 99),
)
def test_both_kernel_paths_keep_allowed_bits_exactly(backend, device, width, dtype, padding, offset, sectors, seed):
    torch.manual_seed(seed)
    # Any bit pattern, NaN payloads included; and words that are empty, full and mixed.
    original = torch.randint(0, 256, (2, width * dtype.itemsize), dtype=torch.uint8, device=device).view(dtype)
    words = torch.randint(-(2**31), 2**31, (2, -(-width // 32)), dtype=torch.int32, device=device)
    words[:, 0::3], words[:, 1::5] = 0, -1
    columns = torch.arange(width, device=device)
    is_allowed = (words[:, columns // 32] >> (columns % 32)) & 1 == 1
    expected = torch.where(is_allowed, bits(original), bits(torch.full_like(original, -math.inf)))

    (logits, buffer), words = shifted(original, padding, offset), shifted(words, 1)[0]
    if backend == "cuda":
        cuda_impl.apply_bitmask(logits, words, width, None, THREADS=32, PACKS=2, BLEND=sectors)
    else:
        with sk.runtime.interpret():
            triton_impl.apply_bitmask(logits, words, width, None, BLOCK=512, SECTORS=sectors)
    assert torch.equal(bits(logits), expected)
    logits.fill_(7)
    assert (buffer == 7).all()


@backends
def test_equals_xgrammar_on_a_real_grammar(backend, device):
    import xgrammar

    info = xgrammar.TokenizerInfo([str(n) for n in range(100)] + ["true", "false"])
    compiler = xgrammar.GrammarCompiler(info)
    mask = xgrammar.allocate_token_bitmask(2, info.vocab_size)
    for row, schema in enumerate(['{"type": "boolean"}', '{"type": "integer"}']):
        xgrammar.GrammarMatcher(compiler.compile_json_schema(schema)).fill_next_token_bitmask(mask, row)
    theirs = torch.randn(2, info.vocab_size)
    ours = theirs.to(device, copy=True)
    xgrammar.apply_token_bitmask_inplace(theirs, mask)
    sk.apply_bitmask(ours, mask.to(device), backend=backend)
    assert torch.equal(ours.cpu(), theirs)
    assert ours[0].isfinite().nonzero().flatten().tolist() == [100, 101]


@gpu_backends
@pytest.mark.parametrize("stride", [32, 32_768])
def test_more_rows_than_a_grid_axis_and_offsets_past_32_bits(backend, device, stride):
    logits = torch.empty(70_000, stride, dtype=torch.bfloat16, device=device)[:, :32].zero_()
    sk.apply_bitmask(logits, torch.ones(70_000, 1, dtype=torch.int32, device=device), backend=backend)
    assert (logits[:, 0] == 0).all()
    assert logits[:, 1:].isinf().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bitmask": torch.zeros(3, 2, dtype=torch.int64)}, TypeError, "bitmask is torch.int64"),
        ({"bitmask": torch.zeros(2, 2, dtype=torch.int32)}, ValueError, "bitmask has 2 rows but logits has 3"),
        ({"bitmask": torch.zeros(3, 2, dtype=torch.int32, device="meta")}, ValueError, "bitmask is on meta"),
        ({"vocab_size": 41}, ValueError, "vocab_size is 41 but must be 0 to 40"),
        ({"indices": [0, 3]}, ValueError, r"indices\[1\] is 3"),
        ({"indices": [-1]}, ValueError, r"indices\[0\] is -1"),
        ({"indices": 1}, TypeError, "indices is int"),
        ({"tail": "drop"}, ValueError, "tail is 'drop'"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(change, error, message):
    logits = torch.zeros(3, 40)
    with pytest.raises(error, match=message):
        sk.apply_bitmask(**{"logits": logits, "bitmask": torch.zeros(3, 2, dtype=torch.int32)} | change)
    assert not logits.any()


def test_autograd_notices_the_write():
    logits = torch.zeros(1, 32, requires_grad=True).exp()
    sk.apply_bitmask(logits, torch.ones(1, 1, dtype=torch.int32), backend="triton")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()

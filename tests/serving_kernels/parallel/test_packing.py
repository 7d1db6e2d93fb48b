import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from serving_kernels import pack_tokens, unpack_tokens
from serving_kernels.parallel.messages import layout_of, parts_of
from tests.support import DEVICE, FLOATS, shifted
from workbench.builtin_ops.pack_tokens import compare

both_backends = pytest.mark.parametrize("backend", ["reference", "triton"])


def packed(backend, **options):
    """Four tokens and three ranks of two experts. The last rank is not needed."""
    hidden, weights = torch.tensor([[10.0], [11], [12], [13]]), torch.arange(1.0, 13).view(4, 3)
    ids = torch.tensor([[3, 0, 2], [1, -1, 6], [-1, -1, -1], [2, 1, 1]])
    result = pack_tokens(*(each.to(DEVICE) for each in (hidden, weights, ids)), 6, 3, backend=backend, **options)
    return result, parts_of(result.messages, layout_of(1, 3, torch.float32, False), torch.float32)


@both_backends
def test_a_token_goes_once_to_each_rank_with_that_rank_s_slots(backend):
    result, parts = packed(backend)
    assert result.counts.tolist() == [3, 2, 0]
    assert result.rows.tolist() == [[3, 0, -1], [1, -1, -1], [-1, -1, -1], [4, 2, -1]]
    assert parts.values[:5, 0].tolist() == [10, 11, 13, 10, 13]
    assert parts.ids[:5].tolist() == [[-1, 0, -1], [1, -1, -1], [-1, 1, 1], [1, -1, 0], [0, -1, -1]]
    assert parts.weights[:5].tolist() == [[0, 2, 0], [4, 0, 0], [0, 11, 12], [1, 0, 3], [10, 0, 0]]


@both_backends
def test_a_token_past_the_capacity_is_counted_and_takes_no_other_rank_s_row(backend):
    result, parts = packed(backend, capacity=2)
    assert result.counts.tolist() == [3, 2, 0]
    assert result.rows.tolist() == [[2, 0, -1], [1, -1, -1], [-1, -1, -1], [3, 6, -1]]
    assert parts.values[:4, 0].tolist() == [10, 11, 10, 13]
    assert parts.ids[4:].tolist() == [[-1] * 3] * 2


def assert_as_reference(inputs):
    got, expected = (pack_tokens(**inputs, backend=backend)._asdict() for backend in ("triton", "reference"))
    compare(got, expected, inputs)


@given(
    tokens=st.integers(0, 6),
    width=st.sampled_from([1, 7, 129, 2050]),
    top_k=st.sampled_from([1, 3, 9]),
    ranks=st.sampled_from([1, 2, 5]),
    capacity=st.sampled_from([None, 1, 4, 130]),
    fp8=st.booleans(),
    dtype=st.sampled_from(FLOATS),
)
def test_any_sizes_and_strides(tokens, width, top_k, ranks, capacity, fp8, dtype):
    made = (
        torch.randn(tokens, width).to(dtype),
        torch.rand(tokens, top_k),
        torch.randint(-1, 3 * ranks + 1, (tokens, top_k)),
    )
    hidden, weights, ids = (shifted(each.to(DEVICE), padding=3, offset=1)[0] for each in made)
    sizes = {"physical_experts": 3 * ranks, "ranks": ranks, "capacity": capacity, "fp8": fp8}
    assert_as_reference({"hidden": hidden, "weights": weights, "ids": ids} | sizes)


@pytest.mark.parametrize(("tokens", "top_k"), [(131, 1), (259, 17)])
def test_positions_carry_over_from_one_tile_of_tokens_to_the_next(tokens, top_k):
    with torch.device(DEVICE):
        assert_as_reference(wb.ops["pack_tokens"].inputs(tokens, hidden=2, experts=32, top_k=top_k, ranks=2))


@both_backends
def test_fp8_keeps_each_block_s_own_range_and_skips_spare_rows(backend):
    hidden = torch.tensor([448.0, -1.0]).repeat(1, 64).double()
    hidden = torch.cat([hidden * 2**-20, hidden * 2**20, hidden[:, :2] * 0], 1).bfloat16().to(DEVICE)
    routing = hidden.new_ones(1, 1), hidden.new_zeros(1, 1, dtype=torch.int32)
    messages = pack_tokens(hidden, *routing, 1, 1, capacity=2, fp8=True, backend=backend).messages
    parts = parts_of(messages, layout_of(258, 1, torch.bfloat16, True), torch.bfloat16)
    unpack_tokens(parts.values, parts.scales, parts.ids, out := hidden.new_full((2, 258), 7), backend=backend)
    assert out.tolist() == [hidden[0].tolist(), [7] * 258]


@pytest.mark.parametrize("fp8", [False, True])
def test_packing_moves_16_bytes_at_a_time_without_spills(fp8):
    *_, kernel = wb.assembly(wb.ops["pack_tokens"]["triton"], tokens=128, fp8=fp8, arch="sm_90").kernels
    assert re.search(r"LDG\S*\.128", kernel.sass)
    assert re.search(r"STG\S*\.128", kernel.sass)
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"ranks": 4}, "there are 4 ranks, which does not divide 6 physical experts"),
        ({"capacity": 0}, "capacity is 0 but must be 1 to"),
        ({"weights": torch.ones(2, 1)}, r"weights has shape \[2, 1\] but ids has \[2, 2\]"),
        ({"hidden": torch.ones(3, 4)}, "ids has 2 rows but hidden has 3"),
        ({"hidden": torch.ones(2, 0)}, "needs at least one column"),
    ],
)
def test_bad_arguments_are_named(change, said):
    tensors = {"hidden": torch.ones(2, 4), "weights": torch.ones(2, 2), "ids": torch.ones(2, 2).int()}
    with pytest.raises(ValueError, match=said):
        pack_tokens(**tensors | {"physical_experts": 6, "ranks": 3} | change)

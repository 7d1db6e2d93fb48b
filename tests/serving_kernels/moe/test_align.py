"""`align_blocks` and `permute`, which share one sort."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import serving_kernels as sk
from serving_kernels.moe.align import cuda_impl
from tests.support import DEVICE, FLOATS, backends, gpu_backends, kernels, shifted
from workbench.builtin_ops import routed_ids
from workbench.common import bits
from workbench.declaring import MarkedAllocations


def buckets(ids, experts):
    """Each expert's slots, by plain Python."""
    found = [[] for _ in range(experts)]
    for slot, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < experts:
            found[expert].append(slot)
    return found


def assert_aligned(alignment, ids, experts, block_size):
    filler = ids.numel()
    padded = [slots + [filler] * (-len(slots) % block_size) for slots in buckets(ids, experts)]
    slots = list(itertools.chain(*padded))
    owners = [expert for expert, own in enumerate(padded) for _ in range(len(own) // block_size)]
    assert alignment.padded_count.tolist() == [len(slots)]
    assert alignment.slots.tolist() == slots + [filler] * (len(alignment.slots) - len(slots))
    assert alignment.block_experts.tolist() == owners + [-1] * (len(alignment.slots) // block_size - len(owners))


@backends
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_invalid_ids_are_dropped(backend, device, dtype):
    ids = torch.tensor([[2, 0], [-1, -1], [2, 7]], dtype=dtype, device=device)
    slots, block_experts, padded_count = sk.align_blocks(ids, 3, 4, backend=backend)
    assert slots.tolist() == [1, 6, 6, 6, 0, 4, 6, 6, 6, 6, 6, 6]
    assert (block_experts.tolist(), padded_count.tolist()) == ([0, 2, -1], [8])
    assert slots.dtype == block_experts.dtype == padded_count.dtype == torch.int32

    hidden, offsets, rows = sk.permute(torch.tensor([[10.0], [11], [12]], device=device), ids, 3, backend=backend)
    assert (hidden[:3].tolist(), offsets.tolist()) == ([[10], [10], [12]], [0, 1, 1, 3])
    assert rows.tolist() == [[1, 0], [-1, -1], [2, -1]]
    assert offsets.dtype == rows.dtype == torch.int32


@backends
@pytest.mark.parametrize(("shape", "value"), [((0, 2), 0), ((3, 0), 0), ((3, 2), -1), ((3, 2), 2**32 + 1)])
def test_with_nothing_to_sort_the_counts_are_still_written(backend, device, shape, value):
    ids = torch.full(shape, value, device=device)
    with MarkedAllocations():
        assert_aligned(sk.align_blocks(ids, 3, 4, backend=backend), ids, 3, 4)
        permuted = sk.permute(torch.ones(len(ids), 8, device=device), ids, 3, backend=backend)
    assert (permuted.offsets.tolist(), permuted.hidden.shape) == ([0] * 4, (ids.numel(), 8))
    assert permuted.rows.tolist() == torch.full(shape, -1).tolist()


ROUTINGS = st.sampled_from(["even", "skewed", "one expert", "invalid"])
EXPERTS = st.sampled_from([1, 3, 33, 256, 1024])


@backends
@settings(max_examples=12)
@given(st.integers(1, 90), EXPERTS, st.integers(1, 10), st.sampled_from([1, 5, 64]), ROUTINGS, st.integers(0, 2))
def test_align_is_a_stable_sort(backend, device, tokens, experts, top_k, block_size, routing, padding):
    ids, _ = shifted(routed_ids(tokens, experts, min(top_k, experts), routing).to(device), padding, padding, fill=0)
    with MarkedAllocations():
        assert_aligned(sk.align_blocks(ids, experts, block_size, backend=backend), ids, experts, block_size)


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=pytest.mark.emulated if DEVICE == "cpu" else ())])
@pytest.mark.parametrize("two_pass", [False, True])
@pytest.mark.parametrize(("warps", "blocks"), [(1, 4), (4, 64), (32, 2)])
def test_cuda_sorts_alike_however_the_work_is_shared(device, warps, blocks, two_pass):
    for tokens, routing in itertools.product([1, 777], ["invalid", "skewed"]):
        ids = routed_ids(tokens, 100, 6, routing).to(device)
        with MarkedAllocations():
            assert_aligned(
                cuda_impl.align_blocks(ids, 100, 16, WARPS=warps, BLOCKS=blocks, TWO_PASS=two_pass), ids, 100, 16
            )


@backends
@settings(max_examples=10)
@given(
    st.integers(1, 9),
    st.integers(1, 20),
    st.sampled_from([1, 24, 1030]),
    st.sampled_from(FLOATS),
    ROUTINGS,
    st.integers(0, 2),
)
def test_permute_copies_every_bit_in_stable_order(backend, device, tokens, top_k, width, dtype, routing, padding):
    hidden = torch.randint(0, 256, (tokens, width * dtype.itemsize), dtype=torch.uint8, device=device).view(dtype)
    ids = routed_ids(tokens, 33, top_k, routing).to(device)
    with MarkedAllocations():
        permuted = sk.permute(shifted(hidden, padding, padding)[0], shifted(ids, padding)[0], 33, backend=backend)
    by_expert = buckets(ids, 33)
    order = list(itertools.chain(*by_expert))
    assert permuted.offsets.tolist() == [0, *itertools.accumulate(map(len, by_expert))]
    assert permuted.rows.flatten().tolist() == [order.index(s) if s in order else -1 for s in range(ids.numel())]
    assert torch.equal(bits(permuted.hidden[: len(order)]), bits(hidden[[slot // top_k for slot in order]]))


@kernels
def test_reducing_by_rows_undoes_permute(backend, device):
    hidden, ids = torch.randn(5, 24, device=device), routed_ids(5, 6, 2, "invalid").to(device)
    with MarkedAllocations():
        permuted = sk.permute(hidden, ids, 6, backend=backend)
    kept = ((ids >= 0) & (ids < 6)).sum(1, keepdim=True)
    assert torch.equal(sk.sum_reduce(permuted.hidden, rows=permuted.rows, backend=backend), hidden * kept)


@gpu_backends
@pytest.mark.parametrize("routing", ["invalid", "skewed", "one expert"])
@pytest.mark.parametrize("tokens", [70_000, 1_000_000])
def test_up_to_a_million_tokens_of_1024_experts(backend, device, tokens, routing):
    with torch.device(device):
        ids = routed_ids(10_000, 1024, 8, routing)[torch.randint(10_000, (tokens,))]
        hidden = torch.randn(tokens, 8, dtype=torch.float16)
    alignment, expected = (sk.align_blocks(ids, 1024, 64, backend=name) for name in (backend, "reference"))
    assert all(map(torch.equal, alignment, expected))
    permuted, expected = (sk.permute(hidden, ids, 1024, backend=name) for name in (backend, "reference"))
    assert all(map(torch.equal, permuted[1:], expected[1:]))
    assert torch.equal(permuted.hidden[: expected.offsets[-1]], expected.hidden[: expected.offsets[-1]])


@gpu_backends
def test_permute_and_reduce_past_32_bit_offsets_with_no_temporary_copy(backend, device):
    with torch.device(device):
        hidden, ids = torch.randn(38_000, 7168, dtype=torch.bfloat16), routed_ids(38_000, 256, 8, "even")
        weights = torch.full(ids.shape, 1 / 8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    permuted = sk.permute(hidden, ids, 256, backend=backend)
    total = sk.sum_reduce(permuted.hidden, weights=weights, rows=permuted.rows, backend=backend)
    assert torch.cuda.max_memory_allocated() - before < permuted.hidden.nbytes + total.nbytes + 8 * ids.nbytes
    assert permuted.hidden.numel() > 2**31
    assert torch.equal(total, hidden)


@gpu_backends
def test_a_graph_sorts_the_ids_that_it_finds(backend, device):
    ids = routed_ids(5000, 64, 8, "even").to(device)
    sk.align_blocks(ids, 64, 16, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        alignment = sk.align_blocks(ids, 64, 16, backend=backend)
    for routing in ("skewed", "invalid"):
        ids.copy_(routed_ids(5000, 64, 8, routing))
        graph.replay()
        assert_aligned(alignment, ids, 64, 16)


IDS = torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (sk.align_blocks, (IDS.float(), 4, 4), TypeError, "ids is torch.float32"),
        (sk.align_blocks, (IDS[0], 4, 4), ValueError, r"ids has shape \[2\]"),
        (sk.align_blocks, (IDS, 1025, 4), ValueError, "num_experts is 1025 but must be 1 to 1024"),
        (sk.align_blocks, (IDS, 4, 0), ValueError, "block_size is 0"),
        (sk.align_blocks, (IDS, 1024, 2**20), ValueError, "block_size is 1048576 .* would overflow"),
        (sk.align_blocks, (IDS[:1].expand(2**29, 2), 4, 4), ValueError, "ids has 1073741824 slots"),
        (sk.permute, (torch.zeros(4, 8), IDS, 4), ValueError, "ids has 3 rows but hidden has 4"),
        (sk.permute, (torch.zeros(3, 8), IDS.to("meta"), 4), ValueError, "ids is on meta"),
        (sk.permute, (IDS, IDS, 4), TypeError, "hidden is torch.int32"),
        (sk.permute, (torch.zeros(3, 8), IDS, 0), ValueError, "num_experts is 0"),
    ],
)
def test_bad_arguments_are_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)

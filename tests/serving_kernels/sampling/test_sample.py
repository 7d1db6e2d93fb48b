"""`sk.sample`. The interpreter takes a good part of a second a row, so on a CPU the frequencies are tested on the CUDA
kernels, and the Triton kernels are tested to draw the same tokens.

Each new vocabulary, dtype or config costs the emulator two builds, so the tests share a few.
"""

import functools
import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import serving_kernels as sk
import workbench as wb
from serving_kernels.sampling import cuda_impl, reference, triton_impl
from tests.support import DEVICE, backends, gpu_backends, shifted
from workbench.checking import Expectation
from workbench.declaring import make_inputs

OP = wb.ops["sample"]
VOCAB = 4300  # 34 chunks: more than a warp has threads, and the last is not full
NAN, INF = math.nan, math.inf

on_cuda_kernels = pytest.mark.emulated if DEVICE == "cpu" else lambda test: test
by_one_warp = functools.partial(cuda_impl.sample, THREADS=32, LANES=4, DRAW_THREADS=32)


def requests(*settings):
    """A call with a row for each (logits, temperature, top_k, top_p, min_p), and a mask that allows every token."""
    logits, *columns = zip(*settings, strict=True)
    rows, names = len(settings), ["temperature", "top_k", "top_p", "min_p"]
    given = {"logits": torch.stack(logits), "bitmask": torch.full((rows, 135), -1, dtype=torch.int32)}
    given |= {"seeds": torch.randint(-(2**63), 2**63 - 1, (rows,)), "positions": torch.randint(2**40, (rows,))}
    for name, column in zip(names, columns, strict=True):
        given[name] = torch.tensor(column, dtype=torch.int32 if name == "top_k" else torch.float32)
    return {name: tensor.to(DEVICE) for name, tensor in given.items()} | {"vocab_size": VOCAB}


def rows_of(given, rows):
    return {name: value[rows] if isinstance(value, torch.Tensor) else value for name, value in given.items()}


def every_path():
    peaked, flat, equal = torch.randn(VOCAB) * 3, torch.randn(VOCAB) / 10, torch.zeros(VOCAB)
    infinite = peaked.masked_fill(peaked > 5, INF).masked_fill(peaked < -1, NAN)
    given = requests(
        (peaked, 1.0, 0, 1.0, 0.0),
        (peaked, 0.8, 8, 0.9, 0.05),  # the chunks' maxima bound the k-th logit
        (flat, 1.0, 100, 1.0, 0.0),  # they do not, and the candidates overflow
        (peaked.round(), 3.0, 600, 0.7, 0.0),  # a long top-k that ends inside a tie
        (equal, 1.0, 0, 0.02, 0.0),  # many rejections, among ties
        (flat, 0.2, 0, 1.0, 0.3),
        (infinite, 1.0, 0, 0.5, 0.0),
        (flat, 1.0, 4000, 0.9, 0.0),  # fewer tokens than k, once it is masked
    )
    given["bitmask"][-1] = torch.randint(2**31, (135,)) * (torch.arange(135) % 16 < 4)
    return given


@on_cuda_kernels
def test_every_path_draws_from_the_references_distribution():
    given, calls = every_path(), 40 if DEVICE == "cpu" else 4000
    draws = [by_one_warp(**given | {"positions": given["positions"] + step}) for step in range(calls)]
    Expectation(OP, given).distribution.verify_frequencies(*draws)


@on_cuda_kernels
def test_a_request_draws_the_same_token_in_any_batch_layout_back_end_and_config():
    given = every_path()
    tokens = by_one_warp(**given)
    for rows in ([3], [7, 0, 7, 2, 5]):
        assert torch.equal(by_one_warp(**rows_of(given, rows)), tokens[rows])
    misaligned = given | {"logits": shifted(given["logits"], padding=3, offset=1, fill=99)[0]}
    assert torch.equal(sk.sample(**misaligned, backend="cuda"), tokens)
    assert torch.equal(wb.Impl(OP, "triton", triton_impl.sample)(**given, BLOCK=8192, DRAW_BLOCK=4096), tokens)


@on_cuda_kernels
def test_a_bad_value_in_a_tensor_is_clamped_or_switches_its_filter_off():
    logits = torch.randn(VOCAB)
    greedy = [(-1.0, 0, 1.0, 0.0), (NAN, 0, 1.0, 0.0), (1e-40, 0, 1.0, 0.0), (1.0, 0, 0.0, 0.0), (1.0, 5, -INF, 0.0)]
    greedy += [(1.0, 0, 1.0, 7.0), (1.0, 5, 1.0, INF)]
    given = requests(*((logits, *each) for each in greedy))
    for run in (by_one_warp, reference.sample):
        assert run(**given).tolist() == [logits.argmax()] * len(greedy)
    unfiltered = [(1.0, 0, 1.0, 0.0), (1.0, -(2**31), NAN, NAN), (1.0, 2**31 - 1, INF, -1.0)]
    given = requests(*((logits, *each) for each in [*unfiltered, (INF, 0, 1.0, 0.0), (1e30, 0, 1.0, 0.0)]))
    for run in (by_one_warp, reference.sample):
        tokens = run(**given | {"seeds": 3, "positions": 4}).tolist()
        assert tokens == [tokens[0]] * 3 + [tokens[3]] * 2
        assert 0 <= min(tokens) <= max(tokens) < VOCAB


@pytest.mark.parametrize("spread", [0.1, 3.0])
@pytest.mark.parametrize(
    ("temperature", "k", "p", "min_p"),
    [(1.0, 50, 1.0, 0.0), (0.7, 0, 0.9, 0.0), (1.3, 0, 1.0, 0.1), (0.6, 20, 0.8, 0.0), (2.0, 700, 0.95, 0.05)],
)
def test_the_kept_set_is_that_of_transformers(spread, temperature, k, p, min_p):
    logits = scores = torch.randn(8, 2000, dtype=torch.float32).double() * spread
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(k or 2000), TopPLogitsWarper(p)]
    for warper in [*warpers, MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    ours = reference.probabilities(logits.float(), temperature=temperature, top_k=k, top_p=p, min_p=min_p)
    assert torch.equal(ours > 0, scores.isfinite())
    torch.testing.assert_close(ours, scores.softmax(1), rtol=1e-4, atol=0)


def counts(row, backend, device, **filters):
    """The draws of each token from one row in bf16, among 70 tokens. The interpreter makes too few to count."""
    draws = 2 if (backend, device) == ("triton", "cpu") else 120
    logits = torch.full((draws, 70), -INF, dtype=torch.bfloat16, device=device)
    for token, logit in row.items():
        logits[:, token] = logit
    tokens = sk.sample(logits, seeds=7, positions=torch.arange(draws, device=device), backend=backend, **filters)
    return {token: int((tokens == token).sum()) for token in tokens.unique().tolist()}


def logs(*probabilities):
    return dict(enumerate(map(math.log, probabilities)))


FAULTS = {
    "ties at the top-k boundary": (logs(0.125, 0.5, 0.125, 0.125, 0.125), {"top_k": 3}, {0: 1, 1: 4, 2: 1}),
    "ties at the top-p boundary": (logs(0.125, 0.5, 0.125, 0.125, 0.125), {"top_p": 0.7}, {0: 1, 1: 4, 2: 1}),
    "top-p that is reached exactly": (logs(0.25, 0.25, 0.25, 0.25), {"top_p": 0.5}, {0: 1, 1: 1}),
    "top-p after top-k": (logs(0.4, 0.3, 0.2, 0.1), {"top_k": 2, "top_p": 0.5}, {0: 1}),
    "one token left": ({69: -20}, {"top_k": 5, "top_p": 0.9}, {69: 1}),
    "a tie with k = 1": ({4: 2, 33: 2}, {"top_k": 1}, {4: 1}),
    "fewer tokens than k": ({4: 2, 33: 2}, {"top_k": 5}, {4: 1, 33: 1}),
    "no token left": ({3: NAN}, {"top_k": 5}, {-1: 1}),
    "greedy with zeros of both signs": ({5: -0.0, 6: 0.0}, {"temperature": 0}, {5: 1}),
}


@backends
@pytest.mark.parametrize(("row", "filters", "odds"), FAULTS.values(), ids=FAULTS)
def test_faults_that_other_samplers_have_had(backend, device, row, filters, odds):
    drawn = counts(row, backend, device, **filters)
    assert drawn.keys() <= odds.keys()
    for token, weight in odds.items():
        total, chance = sum(drawn.values()), weight / sum(odds.values())
        assert abs(drawn.get(token, 0) - total * chance) <= 4 * math.sqrt(total * chance * (1 - chance))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_no_rows_and_no_vocabulary(backend):
    assert sk.sample(torch.zeros(0, 9, device=DEVICE), seeds=1, backend=backend).shape == (0,)
    assert sk.sample(torch.zeros(2, 9, device=DEVICE), seeds=1, vocab_size=0, backend=backend).tolist() == [-1, -1]


def test_numbers_and_tensors_both_compile_into_one_graph():
    def step(logits, seeds, top_p):
        return sk.sample(logits, seeds=seeds, positions=5, temperature=2, top_k=9, top_p=top_p)

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    logits, seeds, top_p = torch.randn(20, 40, device=DEVICE), torch.arange(20, device=DEVICE), torch.rand(20)
    for arguments in [(seeds, 0.9), (3, top_p.to(DEVICE))]:
        assert torch.equal(compiled(logits, *arguments), step(logits, *arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": -0.5}, ValueError, "temperature is -0.5 but must be 0 or more"),
        ({"temperature": NAN}, ValueError, "temperature is nan but must be finite"),
        ({"top_k": -2}, ValueError, "top_k is -2 but must be -1 to"),
        ({"top_k": 0.5}, TypeError, "top_k is float but must be an integer"),
        ({"top_p": 0}, ValueError, "top_p is 0 but must be above 0 and at most 1"),
        ({"top_p": None}, TypeError, "top_p is NoneType but must be a number"),
        ({"min_p": 1.5}, ValueError, "min_p is 1.5 but must be 0 to 1"),
        ({"seeds": 2**64}, ValueError, "seeds is 18446744073709551616 but must be"),
        ({"seeds": torch.zeros(3)}, TypeError, "seeds is torch.float32"),
        ({"positions": -1}, ValueError, "positions is -1 but must be 0 to"),
        ({"top_p": torch.ones(2)}, ValueError, "top_p has 2 entries but logits has 3 rows"),
        ({"top_p": torch.ones(3, device="meta")}, ValueError, "top_p is on meta"),
        ({"bitmask": torch.zeros(2, 2, dtype=torch.int32)}, ValueError, "bitmask has 2 rows but logits has 3"),
        ({"bitmask": torch.zeros(3, 1, dtype=torch.int32), "vocab_size": 33}, ValueError, "must be 0 to 32"),
        ({"logits": torch.zeros(40)}, ValueError, "logits has shape"),
        ({"logits": torch.zeros(1, 2**19 + 1)}, ValueError, "524289 tokens but must have at most 524288"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sk.sample(**{"logits": torch.zeros(3, 40), "seeds": 1} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("filters", ["top_k+top_p", "top_p"])
def test_on_this_gpu_the_logits_are_read_16_bytes_at_a_time_and_nothing_spills(backend, filters):
    kernels = wb.assembly(OP[backend], **OP.cases[0] | {"filters": filters}).kernels
    assert [kernel.spill_bytes for kernel in kernels] == [0, 0]
    assert all("LDG.E.128" in kernel.sass for kernel in kernels)


@gpu_backends
def test_a_graph_replays_with_new_parameters_and_positions(backend, device):
    case = {"rows": 20, "filters": "mixed", "masks": "json"}
    given = make_inputs(OP, case)
    sk.sample(**given, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = sk.sample(**given, backend=backend)
    for step in range(1, 5):
        fresh = make_inputs(OP, case, step)
        for name, tensor in given.items():
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(fresh[name].roll(step, 0))
        graph.replay()
        assert torch.equal(tokens, sk.sample(**given, backend=backend))
        Expectation(OP, given).verify({"result": tokens})


@pytest.mark.gpu
@pytest.mark.parametrize("values", ["peaked", "flat", "tied", "non-finite"])
@pytest.mark.parametrize(("vocab", "dtype"), [(50257, torch.float16), (151936, torch.bfloat16), (2**19, torch.float32)])
def test_large_vocabularies_draw_the_same_alone_and_in_a_batch(vocab, dtype, values):
    given = make_inputs(OP, {"rows": 200, "vocab": vocab, "dtype": dtype, "filters": "mixed", "values": values})
    tokens = sk.sample(**given)
    Expectation(OP, given).verify({"result": tokens})
    for backend in ("triton", "cuda"):
        assert torch.equal(sk.sample(**given, backend=backend), tokens)
        assert torch.equal(sk.sample(**rows_of(given, [77]), backend=backend), tokens[77:78])


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "p"), [(128, 0.5), (129, 1.0), (5000, 0.9), (151935, 0.01), (0, 0.001)])
def test_any_k_and_p_on_flat_rows(k, p):
    given = make_inputs(OP, {"rows": 64, "values": "flat"}) | {"top_k": k, "top_p": p}
    draws = [sk.sample(**given | {"positions": given["positions"] + step}) for step in range(256)]
    Expectation(OP, given).distribution.verify_frequencies(*draws)


@gpu_backends
def test_more_rows_than_a_grid_axis_and_offsets_past_32_bits(backend, device):
    logits = torch.empty(70_000, 32_768, dtype=torch.bfloat16, device=device)[:, :32].fill_(-INF)
    logits[:-1, 1] = logits[-1, 2] = 0
    assert sk.sample(logits, seeds=0, backend=backend).tolist() == [1] * 69_999 + [2]


@gpu_backends
def test_the_logits_are_not_copied(backend, device):
    given = make_inputs(OP, {"rows": 64, "dtype": torch.bfloat16})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sk.sample(**given, backend=backend)
    assert torch.cuda.max_memory_allocated() - before < given["logits"].nbytes / 10

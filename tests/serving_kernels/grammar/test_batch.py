import math
import os
import random
import types

import pytest
import torch
import xgrammar

import serving_kernels as sk
from serving_kernels.grammar import GrammarBatch, GrammarCache, GrammarLogitsProcessor, _batch
from tests.support import FLOATS, devices

A, B, C, EOS = EVERYTHING = [0, 1, 2, 3]


def cache_over(tokens):
    return GrammarCache(xgrammar.TokenizerInfo([*tokens, "<eos>"], stop_token_ids=[len(tokens)]))


def batch_of(*regexes, tokens="abc", **options):
    grammars = cache_over(tokens)
    batch = GrammarBatch(len(regexes), grammars.vocab_size, **options)
    for row, regex in enumerate(regexes):
        batch.join(row, regex and grammars.matcher(regex=regex))
    return batch


def finite(logits):
    return [row.isfinite().nonzero().flatten().tolist() for row in logits.cpu()]


def allowed(batch, **options):
    logits = torch.zeros(len(batch.bitmask), batch.vocab_size, device=batch.bitmask.device)
    batch.apply(logits, **options)
    return finite(logits)


@devices
@pytest.mark.parametrize("backend", ["auto", "reference", "triton"])
def test_each_row_follows_its_own_grammar(device, backend):
    batch = batch_of("ab", None, "[bc]c?", device=device)
    assert allowed(batch, backend=backend) == [[A], EVERYTHING, [B, C]]
    for row, token in enumerate([A, EOS, C]):
        batch.accept(row, token)
    assert allowed(batch, backend=backend) == [[B], EVERYTHING, [C, EOS]]


@devices
@pytest.mark.parametrize("dtype", FLOATS)
def test_free_and_finished_rows_keep_their_bits_and_others_lose_the_padding(device, dtype):
    batch = batch_of(None, "a", "b", None, device=device)
    batch.accept(1, A)
    batch.accept(1, EOS)
    before = torch.randn(4, 70, dtype=dtype, device=device)
    before[:, 1], before[:, 66] = math.inf, math.nan
    logits, expected = before.clone(), before.clone()
    expected[2] = -math.inf
    expected[2, B] = before[2, B]
    batch.apply(logits)
    assert torch.equal(logits.view(torch.uint8), expected.view(torch.uint8))
    assert [batch.is_finished(row) for row in range(4)] == [False, True, False, False]


@devices
def test_a_request_inherits_nothing_from_the_last_in_its_row(device):
    grammars, batch = cache_over("abc"), GrammarBatch(2, 4, device=device)
    batch.join(0, grammars.matcher(regex="ab"))
    for token in (A, B, EOS):
        assert allowed(batch) == [[token], EVERYTHING]
        batch.accept(0, token)
    batch.leave(0)
    batch.join(0, None)
    batch.join(1, grammars.matcher(regex="ab"))
    assert allowed(batch) == [EVERYTHING, [A]]
    assert (batch.bitmask[0].tolist(), batch.indices.tolist()) == ([-1], [-1, 1])
    assert grammars.stats().misses == 1


@devices
def test_a_request_can_move_to_another_row(device):
    batch = batch_of(None, "ab", device=device)
    batch.accept(1, A)
    batch.join(0, batch.leave(1))
    assert allowed(batch) == [[B], EVERYTHING]
    assert batch.leave(1) is None


@devices
@pytest.mark.parametrize("max_threads", [1, 3])
def test_random_traffic_equals_a_loop_over_xgrammar(device, max_threads, monkeypatch):
    monkeypatch.setattr(_batch, "_ROWS_PER_THREAD", 1)
    letters = "abcdef"
    grammars = cache_over([*letters, *(x + y for x in letters for y in letters)])
    regexes, size, rng = ["(ab|cd)+", "[a-c]{2,5}f", "e?", "[^a]*a"], grammars.vocab_size, random.Random(0)
    batch, twins, steps = GrammarBatch(6, size, device=device, max_threads=max_threads), {}, []
    for _ in range(150):
        row, regex = rng.randrange(6), rng.choice([*regexes, None])
        batch.leave(row)
        twins.pop(row, None)
        if regex:
            batch.join(row, grammars.matcher(regex=regex))
            twins[row] = grammars.matcher(regex=regex)

        expected = torch.randn(6, size)
        logits, mask = expected.to(device, copy=True), xgrammar.allocate_token_bitmask(6, size)
        live = [row for row, twin in twins.items() if not twin.is_terminated()]
        for row in live:
            twins[row].fill_next_token_bitmask(mask, row)
        xgrammar.apply_token_bitmask_inplace(expected, mask)
        batch.apply(logits)
        steps.append((logits, expected, batch.bitmask.clone(), mask))
        for row in live:
            token = expected[row].argmax().item()
            assert twins[row].accept_token(token)
            batch.accept(row, token)
    for logits, expected, bitmask, mask in steps:
        assert torch.equal(logits.cpu(), expected)
        assert torch.equal(bitmask.cpu(), mask)


@devices
def test_a_step_is_one_call_on_a_mask_that_never_moves(device, monkeypatch):
    calls = []
    monkeypatch.setattr(_batch, "apply_bitmask", lambda _, mask, **options: calls.append((mask, options["indices"])))
    batch = batch_of("a", None, "b", "c", device=device)
    for row in (3, 0, 2):
        allowed(batch)
        batch.leave(row)
    assert len(calls) == 3
    assert len({(mask.data_ptr(), indices.data_ptr()) for mask, indices in calls}) == 1


@pytest.mark.parametrize(
    ("rows", "max_threads", "cpus", "threads"), [(15, 8, 8, 1), (32, 8, 8, 4), (32, 3, 8, 3), (32, 8, 2, 2)]
)
def test_threads_are_bounded_by_the_rows_the_setting_and_the_cpus(rows, max_threads, cpus, threads, monkeypatch):
    asked, filler = [], xgrammar.BatchGrammarMatcher(1)
    monkeypatch.setattr(xgrammar, "BatchGrammarMatcher", lambda count: asked.append(count) or filler)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    assert allowed(batch_of(*"a" * rows, max_threads=max_threads)) == [[A]] * rows
    assert asked == [threads]


@devices
def test_fill_serves_masked_argmax(device):
    batch = batch_of("[ab]", None, device=device)
    batch.fill()
    logits = torch.arange(4.0, device=device).repeat(2, 1)
    assert sk.masked_argmax(logits, batch.bitmask, vocab_size=4).tolist() == [B, EOS]


@devices
def test_logits_may_stop_at_the_last_constrained_row(device):
    batch, logits = batch_of("c", None, None, device=device), torch.zeros(1, 4, device=device)
    batch.apply(logits)
    assert finite(logits) == [[C]]
    batch.leave(0)
    batch.apply(logits[:0])


@devices
def test_a_batch_made_in_inference_mode_works_outside_it(device):
    with torch.inference_mode():
        batch = batch_of("ab", device=device)
        assert allowed(batch) == [[A]]
    batch.accept(0, A)
    assert allowed(batch) == [[B]]


def test_rollback_undoes_tokens_and_the_stop():
    batch = batch_of("abc", None)
    for token in (A, B, C, EOS):
        batch.accept(0, token)
    assert allowed(batch)[0] == EVERYTHING
    for tokens, expected in [(1, EOS), (0, EOS), (2, B)]:
        batch.rollback(0, tokens)
        batch.rollback(1, tokens)
        assert allowed(batch) == [[expected], EVERYTHING]


def test_jump_forward_gives_the_forced_text_and_does_not_advance():
    batch = batch_of("abc(a|b)", None)
    assert [batch.jump_forward(row) for row in (0, 0, 1)] == ["abc", "abc", ""]
    for token, forced in [(A, "bc"), (B, "c"), (C, ""), (A, ""), (EOS, "")]:
        batch.accept(0, token)
        assert batch.jump_forward(0) == forced


def test_jump_forward_gives_whole_characters_only():
    batch = batch_of("a(é|è)b", tokens=[b"a", b"\xc3", b"\xa9", b"\xa8", b"b"])
    for token, forced in [(0, "a"), (1, ""), (2, ""), (4, "b")]:
        assert batch.jump_forward(0) == forced
        batch.accept(0, token)


def test_a_matcher_may_be_advanced_directly():
    matcher, batch = cache_over("abc").matcher(regex="abc"), GrammarBatch(1, 4)
    batch.join(0, matcher)
    assert matcher.accept_string(batch.jump_forward(0))
    assert allowed(batch) == [[EOS]]
    assert matcher.accept_token(EOS)
    assert allowed(batch) == [EVERYTHING]


def test_a_finished_request_can_move_and_roll_back():
    batch = batch_of("a", None)
    batch.accept(0, A)
    batch.accept(0, EOS)
    batch.join(1, batch.leave(0))
    with pytest.raises(ValueError, match="row 1 has finished"):
        batch.accept(1, A)
    batch.rollback(1, 2)
    assert allowed(batch) == [EVERYTHING, [A]]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda batch, _: batch.accept(1, C), ValueError, "row 1 does not allow token 2"),
        (lambda batch, _: batch.accept(1, EOS), ValueError, "row 1 does not allow token 3"),
        (lambda batch, _: batch.accept(1, 2**32 + B), ValueError, "token is 4294967297 but must be 0 to 3"),
        (lambda batch, _: batch.accept(1, torch.tensor(B)), TypeError, "token is Tensor"),
        (lambda batch, _: batch.accept(-1, B), ValueError, "row is -1 but must be 0 to 1"),
        (lambda batch, _: batch.leave(2), ValueError, "row is 2"),
        (lambda batch, _: batch.rollback(1, 2), ValueError, "tokens is 2, but row 1 has accepted fewer"),
        (lambda batch, _: batch.rollback(1, -1), ValueError, "tokens is -1"),
        (lambda batch, _: batch.join(1, None), ValueError, "row 1 is taken"),
        (lambda batch, matcher: batch.join(0, matcher), ValueError, "already in row 1"),
        (lambda batch, _: batch.join(0, "ab"), TypeError, "matcher is str"),
        (lambda batch, _: batch.join(0, cache_over("a" * 40).matcher(regex="a")), ValueError, "vocab_size of 4"),
        (lambda batch, _: batch.apply(torch.zeros(1, 4)), ValueError, "1 rows but row 1 has a grammar"),
        (lambda batch, _: batch.apply(torch.zeros(3, 4)), ValueError, "3 rows but max_rows is 2"),
        (lambda batch, _: batch.apply(torch.zeros(2, 3)), ValueError, "3 columns but the vocabulary has 4"),
        (lambda batch, _: batch.apply(torch.zeros(4)), ValueError, "logits has shape"),
        (lambda batch, _: batch.apply(torch.zeros(2, 4, device="meta")), ValueError, "logits is on meta"),
        (lambda batch, _: batch.apply(torch.zeros(2, 4), backend="fast"), ValueError, "backend is 'fast'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, error, message):
    matcher, batch = cache_over("abc").matcher(regex="ab"), GrammarBatch(2, 4)
    batch.join(1, matcher)
    batch.accept(1, A)
    with pytest.raises(error, match=message):
        mistake(batch, matcher)
    assert allowed(batch) == [EVERYTHING, [B]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_rows", 0),
        ("vocab_size", 0),
        ("max_pending", 0),
        ("max_threads", 0),
        ("device", "meta"),
        ("device", "gpu"),
        ("device", "cuda:99"),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"^{name} is '?{value}"):
        GrammarBatch(**{"max_rows": 1, "vocab_size": 4, name: value})


def spelling_batch(**options):
    """Its one row allows only token i at step i. Whatever a first step has to load or compile is ready."""
    batch = batch_of("abcdefgh", tokens="abcdefghijklmnopqrstuvwxyzABCDE", device="cuda", **options)
    assert allowed(batch) == [[0]]
    return batch, [torch.zeros(1, 32, device="cuda") for _ in range(8)]


def keep_the_gpu_busy():
    """For about half a second. The event marks the end."""
    torch.cuda._sleep(10**9)
    return torch.cuda.current_stream().record_event()


@pytest.mark.gpu
@pytest.mark.parametrize("max_pending", [1, 2, 8])
def test_a_pinned_buffer_is_not_refilled_while_its_copy_is_pending(max_pending):
    batch, steps = spelling_batch(max_pending=max_pending)
    busy = keep_the_gpu_busy()
    for token, logits in enumerate(steps):
        batch.apply(logits)
        batch.accept(0, token)
    ran_ahead = not busy.query()
    assert finite(torch.cat(steps)) == [[token] for token in range(8)]
    assert ran_ahead == (max_pending == 8)


@pytest.mark.gpu
def test_a_step_on_another_stream_does_not_overwrite_a_mask_in_use():
    (batch, steps), other = spelling_batch(), torch.cuda.Stream()
    torch.cuda.synchronize()
    batch.fill()
    keep_the_gpu_busy()
    sk.apply_bitmask(steps[0], batch.bitmask, indices=batch.indices)
    batch.accept(0, 0)
    with torch.cuda.stream(other):
        batch.apply(steps[1])
    torch.cuda.synchronize()
    assert finite(torch.cat(steps[:2])) == [[0], [1]]


@pytest.mark.gpu
def test_a_step_allocates_nothing_and_uploads_from_pinned_memory():
    batch, steps = spelling_batch()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    for logits in steps:
        batch.apply(logits)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert [staging.bitmask.is_pinned() for staging, _ in (*batch._mask._idle, *batch._mask._pending)] == [True] * 8


@pytest.mark.gpu
def test_a_graph_replays_the_mask_of_the_latest_fill():
    batch, logits = batch_of("ab", None, device="cuda"), torch.zeros(2, 4, device="cuda")
    sk.apply_bitmask(logits, batch.bitmask, vocab_size=4, indices=batch.indices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits.zero_()
        with pytest.raises(RuntimeError, match="cannot capture the filling"):
            batch.apply(logits)
        sk.apply_bitmask(logits, batch.bitmask, vocab_size=4, indices=batch.indices)

    def replayed():
        batch.fill()
        graph.replay()
        return finite(logits)

    assert replayed() == [[A], EVERYTHING]
    batch.accept(0, A)
    batch.join(1, batch.leave(0))
    assert replayed() == [EVERYTHING, [B]]


def test_a_vocab_size_that_is_wrong_by_less_than_a_word_is_refused():
    ours = cache_over("abc").matcher(regex="a")
    with pytest.raises(ValueError, match="vocab_size of 5, but for 4"):
        GrammarBatch(1, 5).join(0, ours)
    with pytest.raises(ValueError, match=r"matchers\[1\] was not made for the vocab_size of 5"):
        GrammarLogitsProcessor([None, ours], 5)
    with pytest.raises(ValueError, match="vocab_size of 5, but for 4"):
        GrammarBatch(1, 5).join(0, ours.fork().fork())
    info = xgrammar.TokenizerInfo([*"abc", "<eos>"], stop_token_ids=[EOS])
    theirs = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_regex("a"))
    with pytest.raises(ValueError, match="vocab_size of 3: it stops at token 3"):
        GrammarBatch(1, 3).join(0, theirs)
    with pytest.raises(ValueError, match="vocab_size of 40"):
        GrammarBatch(1, 40).join(0, theirs)


def test_time_rows_puts_the_slow_row_first(monkeypatch):
    batch, clock = batch_of("a", None, "b", "c"), [0.0]
    batch.accept(3, C)
    batch.accept(3, EOS)
    slow = batch.leave(2)
    batch.join(2, slow)
    fill = xgrammar.GrammarMatcher.fill_next_token_bitmask

    def timed_fill(matcher, mask):
        clock[0] += 8 if matcher is slow else 1
        return fill(matcher, mask)

    monkeypatch.setattr(xgrammar.GrammarMatcher, "fill_next_token_bitmask", timed_fill)
    monkeypatch.setattr(_batch, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    assert list(batch.time_rows().items()) == [(2, 8), (0, 1)]
    assert allowed(batch) == [[A], EVERYTHING, [B], EVERYTHING]

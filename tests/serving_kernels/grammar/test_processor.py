import math
import re
import types

import pytest
import torch
import transformers
import xgrammar

from serving_kernels.grammar import GrammarCache, GrammarLogitsProcessor
from tests.support import devices

TOKENS = ["a", "b", "c", "<eos>", "<pad>"]
A, B, C, EOS, PAD = range(5)
INFO = xgrammar.TokenizerInfo([*TOKENS[:PAD], ""], stop_token_ids=[EOS])  # an empty token is a special one
WITHOUT_STOP = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["a"])).compile_regex("a")


def processor_of(*regexes, **options):
    grammars = GrammarCache(INFO)
    return GrammarLogitsProcessor([regex and grammars.matcher(regex=regex) for regex in regexes], 5, **options)


def allowed(processor, *rows):
    """After a prompt of one token and then the tokens of `rows`."""
    scores = processor(torch.tensor([[C, *row] for row in rows]), torch.zeros(len(rows), 5))
    return [row.isfinite().nonzero().flatten().tolist() for row in scores]


def generate(processor, rows, device="cpu", **options):
    """With a tiny, random model, whose logits are wider than the vocabulary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, eos_token_id=EOS, pad_token_id=PAD, **sizes)
    model, prompts = transformers.LlamaForCausalLM(config).to(device).eval(), torch.full((rows, 1), C, device=device)
    options |= {"attention_mask": torch.ones_like(prompts), "logits_processor": [processor] if processor else []}
    return model.generate(prompts, max_new_tokens=8, return_dict_in_generate=True, **options)


def texts(output):
    return ["".join(TOKENS[token] for token in row[1:] if token != PAD) for row in output.sequences.tolist()]


@devices
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 2, "temperature": 2.0}], ids=["greedy", "sampled"]
)
def test_rows_of_different_lengths_follow_their_grammars(device, options):
    regexes = ["a", "[ab]{3}c", "(cb|ba){1,3}"]
    for regex, text in zip(regexes, texts(generate(processor_of(*regexes), 3, device, **options)), strict=True):
        assert re.fullmatch(f"{regex}<eos>", text)


@devices
def test_a_free_row_and_the_raw_logits_are_left_alone(device):
    output = generate(processor_of("a{7}", None), 2, device, output_logits=True, output_scores=True)
    logits, scores = torch.stack(output.logits, 1), torch.stack(output.scores, 1)
    assert logits.isfinite().all()
    assert torch.equal(scores[1], logits[1])
    assert scores[0].isfinite().nonzero()[:, 1].tolist() == [A] * 7 + [EOS]


def test_one_matcher_can_serve_many_rows_and_is_not_advanced():
    matcher = GrammarCache(INFO).matcher(regex="a[bc]{3}")
    assert matcher.accept_token(A)
    output = generate(GrammarLogitsProcessor([matcher] * 4, 5), 1, do_sample=True, num_return_sequences=4)
    assert [bool(re.fullmatch("[bc]{3}<eos>", text)) for text in texts(output)] == [True] * 4
    assert matcher.accept_string("bcb")


def test_a_finished_row_is_allowed_only_the_stop_token():
    processor = processor_of("a", "b+")
    rows = [A, EOS, PAD], [B, B, B]
    steps = [allowed(processor, *(row[:step] for row in rows)) for step in range(4)]
    assert steps == [[[A], [B]]] + [[[EOS], [B, EOS]]] * 3


def test_a_row_that_something_else_stops_needs_pad_token_id():
    def stop_the_first_row(input_ids, scores, **_):
        return torch.tensor([input_ids.shape[1] > 2, False])

    options = {"stopping_criteria": [stop_the_first_row]}
    assert texts(generate(processor_of("a{5}", "b{5}", pad_token_id=PAD), 2, **options)) == ["aa", "bbbbb<eos>"]
    with pytest.raises(ValueError, match=r"row 0 does not allow token 4 .* pass pad_token_id"):
        generate(processor_of("a{5}", "b{5}"), 2, **options)


def test_a_setting_that_bans_every_allowed_token_is_reported():
    with pytest.raises(ValueError, match=r"row 1 has no token left: .* min_new_tokens"):
        generate(processor_of("a+", "b"), 2, min_new_tokens=4)


def test_a_second_prompt_is_refused():
    processor = processor_of("ab")
    generate(processor, 1)
    with pytest.raises(ValueError, match="make a new GrammarLogitsProcessor"):
        generate(processor, 1)


@pytest.mark.parametrize("entries", [1, 3])
def test_beam_search_is_refused(entries):
    with pytest.raises(ValueError, match="beam search"):
        generate(processor_of(*["[abc]{6}"] * entries), 1, num_beams=3)


@pytest.mark.parametrize(
    ("rows", "width", "message"),
    [
        ([[C, A], [C, A]], 5, "row 1 does not allow token 0"),
        ([[C], [C]], 5, "not that of the last step plus one token"),
        ([[C, A], [A, B]], 5, "not that of the last step plus one token"),
        ([[C, A]], 5, "scores has 1 rows but matchers has 2"),
        ([[C, A], [C, B]], 4, "scores has 4 columns but vocab_size is 5"),
    ],
)
def test_a_refused_step_changes_nothing(rows, width, message):
    processor = processor_of("ab", "bc")
    allowed(processor, [], [])
    with pytest.raises(ValueError, match=message):
        processor(torch.tensor(rows), torch.zeros(len(rows), width))
    assert allowed(processor, [A], [B]) == [[B], [C]]


def test_earlier_bans_stay():
    scores = torch.tensor([[-math.inf, 1.0, 2.0, 3.0, 4.0]])
    assert processor_of("[ab]")(torch.tensor([[C]]), scores).tolist() == [[-math.inf, 1.0, *[-math.inf] * 3]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"matchers": None}, TypeError, "matchers is NoneType but must be a list"),
        ({"matchers": []}, ValueError, "matchers is empty"),
        ({"matchers": [None, "a+"]}, TypeError, r"matchers\[1\] is str"),
        ({"matchers": [xgrammar.GrammarMatcher(WITHOUT_STOP)]}, ValueError, "no stop token"),
        ({"vocab_size": None}, TypeError, "vocab_size is NoneType"),
        ({"pad_token_id": -1}, ValueError, "pad_token_id is -1"),
    ],
)
def test_bad_settings(arguments, error, message):
    with pytest.raises(error, match=message):
        GrammarLogitsProcessor(**{"matchers": [None], "vocab_size": 5} | arguments)


def test_a_with_block_reports_that_paged_generation_ignored_the_processor(monkeypatch):
    def generate_batch(self, inputs, **_):  # the real one sizes its cache from the machine's free memory
        return {"req_0": types.SimpleNamespace(prompt_ids=inputs[0], generated_tokens=[B, EOS])}

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate_batch", generate_batch)
    with pytest.raises(RuntimeError, match=r"never called.*paged"), processor_of("a") as processor:
        generate(processor, 1, cache_implementation="paged")
    with processor_of("a") as processor:
        assert texts(generate(processor, 1)) == ["a<eos>"]


def test_a_processor_that_was_never_called_warns_when_it_is_freed():
    used, unused, free = processor_of("a"), processor_of("a"), processor_of(None)
    allowed(used, [])
    with pytest.warns(RuntimeWarning, match=r"never called.*paged") as caught:
        del used, unused, free
    assert [each.filename for each in caught] == [__file__]

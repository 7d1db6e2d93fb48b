"""How a cache reads a tokenizer: its special tokens, its stop tokens and the text of the others."""

import functools
import re

import pytest
import tokenizers
import torch
import transformers
import xgrammar

from serving_kernels.grammar import GrammarBatch, GrammarCache

START, END = 1, 2  # SmolLM2's <|im_start|> and <|im_end|>


@functools.cache
def smol():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.cache
def smol_cache():
    return GrammarCache(smol())


def allowed(cache, matcher):
    batch, logits = GrammarBatch(1, cache.vocab_size), torch.zeros(1, cache.vocab_size)
    batch.join(0, matcher)
    batch.apply(logits)
    return set(logits[0].isfinite().nonzero().flatten().tolist())


def unigram(decoder, *added):
    """A tokenizer like T5's, which marks the start of a word with ▁."""
    pieces = ["<unk>", "</s>", "▁", "▁green", "▁tea", *"greentacups,12"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], 0))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), decoder
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    tokenizer.add_tokens(list(added))
    return tokenizer


@pytest.mark.parametrize(
    "grammar",
    [
        {"json_schema": {"type": "string", "description": "Ends before <|im_start|>"}},
        {"json_schema": {"type": "string", "maxLength": 99}},
        {"regex": '".*"|<|im_start|>'},
        {"ebnf": 'root ::= [^!]* "!"  # "<|im_start|>"'},
    ],
)
def test_special_tokens_are_not_text(grammar):
    matcher = smol_cache().matcher(**grammar)
    assert matcher.accept_string('"harb')
    tokens = allowed(smol_cache(), matcher)
    assert len(smol().added_tokens_decoder) == 17
    assert tokens.isdisjoint(smol().added_tokens_decoder)
    assert smol().convert_tokens_to_ids("our") in tokens
    assert not matcher.accept_token(START)


@pytest.mark.parametrize(
    ("grammar", "before"),
    [
        ({"regex": re.escape("<|im_start|>") + "a"}, ""),
        ({"ebnf": 'root ::= "<|im_start|>a"'}, ""),
        ({"ebnf": f'root ::= Token({START}) "a"'}, ""),
        ({"json_schema": {"const": "<|im_start|>a"}}, '"'),
    ],
)
def test_a_grammar_can_name_a_special_token(grammar, before):
    matcher = smol_cache().matcher(**grammar)
    assert matcher.accept_string(before)
    assert allowed(smol_cache(), matcher).intersection(smol().added_tokens_decoder) == {START}
    assert matcher.accept_token(START)
    assert matcher.accept_string("a")


def test_a_token_that_is_named_by_its_id_is_not_text():
    matcher = smol_cache().matcher(ebnf=f'root ::= [^!]* "!" Token({START})')
    assert START not in allowed(smol_cache(), matcher)
    assert matcher.accept_string("!")
    assert allowed(smol_cache(), matcher) == {START}


def test_each_stop_token_is_allowed_only_at_the_end():
    cache = GrammarCache(smol(), stop_token_ids=[0, END])
    matcher = cache.matcher(json_schema={"type": "string"})
    assert matcher.accept_string('"harb')
    assert allowed(cache, matcher).isdisjoint({0, END})
    assert matcher.accept_string('"')
    assert allowed(cache, matcher) == {0, END}


def test_a_stop_token_that_is_replaced_does_not_become_text():
    cache = GrammarCache(xgrammar.TokenizerInfo(["a", "<old>", "<new>"], stop_token_ids=[1]), stop_token_ids=2)
    assert allowed(cache, cache.matcher(regex=".*")) == {0, 2}


@pytest.mark.parametrize(
    ("stops", "error", "message"),
    [
        ([], ValueError, "stop_token_ids is empty"),
        ([99], ValueError, "a stop token is 99"),
        ("</s>", TypeError, "is str"),
    ],
)
def test_bad_stop_tokens(stops, error, message):
    with pytest.raises(error, match=message):
        GrammarCache(unigram(tokenizers.decoders.Metaspace()), stop_token_ids=stops)


def test_without_an_eos_a_well_known_stop_token_is_used():
    tokenizer = unigram(tokenizers.decoders.Metaspace())
    tokenizer.eos_token = None
    assert GrammarCache(tokenizer).matcher(regex="a").stop_token_ids == [tokenizer.convert_tokens_to_ids("</s>")]


def test_a_word_marker_is_read_as_a_space():
    tokenizer = unigram(tokenizers.decoders.Metaspace(), "<tool>")
    cache = GrammarCache(tokenizer)
    matcher, tokens = cache.matcher(regex="green tea<tool>"), []
    while not matcher.is_terminated():
        tokens.append(max(allowed(cache, matcher)))
        assert matcher.accept_token(tokens[-1])
    assert tokenizer.decode(tokens) == "green tea<tool></s>"


@pytest.mark.parametrize(
    "decoder", [tokenizers.decoders.WordPiece(), tokenizers.decoders.Replace("▁", "_"), None], ids=range(3)
)
def test_a_tokenizer_that_decodes_in_another_way_is_refused(decoder):
    with pytest.raises(ValueError, match="tokenizer cannot be used with a grammar"):
        GrammarCache(unigram(decoder))


def test_an_added_token_that_decodes_to_other_text_is_banned():
    decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("<quote>", '"'), tokenizers.decoders.Metaspace()]
    )
    tokenizer = unigram(decoder, "<quote>", "<tool>")
    cache = GrammarCache(tokenizer)
    assert allowed(cache, cache.matcher(regex="<.*")) == {tokenizer.convert_tokens_to_ids("<tool>")}

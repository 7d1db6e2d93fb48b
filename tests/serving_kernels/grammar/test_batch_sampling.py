"""`GrammarBatch.sample` and `GrammarBatch.fill_draft`."""

import json
import math

import jsonschema
import pytest
import torch
import xgrammar
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving_kernels.grammar import GrammarBatch, GrammarCache
from serving_kernels.grammar.bitmask.reference import banned_tokens
from tests.serving_kernels.grammar.test_batch import EOS, EVERYTHING, A, B, C, allowed, batch_of
from tests.support import DEVICE, devices


def tokens_of(bitmask):
    return [(~row).nonzero().flatten().tolist() for row in banned_tokens(bitmask.cpu(), 4)]


@devices
def test_a_step_draws_what_each_grammar_allows_and_advances_it(device):
    batch = batch_of("ab", None, "c", device=device)
    logits = torch.tensor([[0.0, 0, 0, 0, 99], [0, 50, 0, 0, 99], [0, 0, 0, 0, 99]], device=device)
    steps = [batch.sample(logits, seeds=1, positions=step).tolist() for step in range(3)]
    assert [step[:2] for step in steps] == [[A, B], [B, B], [EOS, B]]
    assert [step[2] for step in steps[:2]] == [C, EOS]
    assert [batch.is_finished(row) for row in range(3)] == [True, False, True]


def test_a_row_with_no_token_left_and_a_bad_call_do_not_advance():
    batch = batch_of("ab", "bc")
    with pytest.raises(ValueError, match="top_p is 2"):
        batch.sample(torch.zeros(2, 4), seeds=0, top_p=2)
    with pytest.raises(ValueError, match="logits has 1 rows but row 1 has a grammar"):
        batch.sample(torch.zeros(1, 4), seeds=0)
    assert batch.sample(torch.tensor([[-math.inf, 0, 0, 0]] * 2), seeds=0).tolist() == [-1, B]
    assert allowed(batch) == [[A], [C]]


@devices
def test_a_draft_gets_the_mask_of_every_position_and_no_row_advances(device):
    batch = batch_of("ab?c", None, "bc", "a", "a+", device=device, max_draft=3)
    before = allowed(batch)
    masks = batch.fill_draft([[A, B, C], [C, C, C], [B, B, C], [A, EOS, A], [A, -1, A]])
    assert tokens_of(masks) == [
        *([A], [B, C], [C], [EOS]),
        *[EVERYTHING] * 4,
        *([B], [C], EVERYTHING, EVERYTHING),  # its second token is banned
        *([A], [EOS], EVERYTHING, EVERYTHING),
        *([A], [A, EOS], EVERYTHING, EVERYTHING),
    ]
    assert allowed(batch) == before
    batch.leave(4)
    shorter = batch.fill_draft(torch.tensor([[B], [A], [B], [A]], device=device))
    assert tokens_of(shorter) == [[A], EVERYTHING, EVERYTHING, EVERYTHING, [B], [C], [A], [EOS]]
    assert shorter.data_ptr() == masks.data_ptr()


def test_the_masks_of_a_draft_are_those_of_stepping_through_it():
    cache = GrammarCache(xgrammar.TokenizerInfo([*(bytes([b]) for b in range(128)), b"<eos>"], stop_token_ids=[128]))
    batch, draft = GrammarBatch(1, cache.vocab_size, max_draft=16), list(b'[12, "?_", true]')
    batch.join(0, cache.matcher(json_schema={"type": "array", "items": {}}))
    masks = batch.fill_draft([draft])
    for mask, token in zip(masks, [*draft, 128], strict=True):
        batch.fill()
        assert torch.equal(mask, batch.bitmask[0])
        batch.accept(0, token)


@pytest.mark.parametrize(
    ("drafts", "error", "message"),
    [
        ([A, B], TypeError, "must be a list of lists"),
        ([[A], [A, B]], ValueError, r"drafts\[1\] has 2 tokens but drafts\[0\] has 1"),
        ([[A] * 3] * 2, ValueError, "3 tokens a row but the batch's max_draft is 2"),
        ([[A], [4]], ValueError, r"drafts\[1\]\[0\] is 4 but must be -1 to 3"),
        ([[A]], ValueError, "drafts has 1 rows but row 1 has a grammar"),
        ([[A]] * 3, ValueError, "drafts has 3 rows but max_rows is 2"),
    ],
)
def test_a_bad_draft_is_named(drafts, error, message):
    with pytest.raises(error, match=message):
        batch_of("ab", "ab", max_draft=2).fill_draft(drafts)


@torch.inference_mode()
def test_a_real_model_writes_valid_json_by_sampling():
    name, rows = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
    if is_offline_mode() and not try_to_load_from_cache(name, "config.json"):
        pytest.skip(f"needs {name}, and downloads are switched off")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    age = {"type": "integer", "minimum": 1, "maximum": 99}
    schema = {"type": "object", "properties": {"age": age}, "required": ["age"]}
    cache = GrammarCache(tokenizer, vocab_size=model.config.vocab_size)
    batch = GrammarBatch(rows, cache.vocab_size, device=DEVICE)
    for row in range(rows):
        batch.join(row, cache.matcher(json_schema=schema, any_whitespace=False))

    tokens = tokenizer(["A pet:"] * rows, return_tensors="pt").input_ids.to(DEVICE)
    outputs, seeds = [[] for _ in range(rows)], torch.arange(rows, device=DEVICE)
    while live := [row for row in range(rows) if not batch.is_finished(row)]:
        logits = model(tokens, logits_to_keep=1).logits[:, -1]
        drawn = batch.sample(logits, seeds=seeds, positions=tokens.shape[1], temperature=1.5, top_k=50, top_p=0.95)
        tokens = torch.cat([tokens, drawn[:, None]], 1)
        for row in live:
            outputs[row].append(int(drawn[row]))
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert len(set(texts)) > 1

"""A real model under real grammars."""

import json

import pytest
import torch
import xgrammar
from huggingface_hub import is_offline_mode
from transformers import AutoModelForCausalLM, AutoTokenizer
from xgrammar.contrib.hf import LogitsProcessor as XgrammarProcessor

from serving_kernels.grammar import GrammarCache, GrammarLogitsProcessor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# Every schema bounds its text, so that each row ends whatever the model prefers.
REQUESTS = {
    "Who wrote Emma?": record(name={"type": "string", "maxLength": 12}, alive={"type": "boolean"}),
    "What is the sea like?": None,
    "List two primes.": {
        "type": "array",
        "items": {"type": "integer", "minimum": 2, "maximum": 99},
        "minItems": 2,
        "maxItems": 3,
    },
    "Is 'I love it' kind?": record(tone={"enum": ["kind", "rude"]}),
}
FREE = list(REQUESTS.values()).index(None)


def test_a_batch_of_schemas_and_one_free_request():
    jsonschema = pytest.importorskip("jsonschema")
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError:
        if not is_offline_mode():
            raise
        pytest.skip(f"needs {MODEL}, and downloads are switched off")
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in REQUESTS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )

    def generate(processor):
        output = model.generate(**prompts, logits_processor=[processor], do_sample=False, max_new_tokens=40)
        return output[:, prompts["input_ids"].shape[1] :]

    grammars = GrammarCache(tokenizer, vocab_size=model.config.vocab_size)
    matchers = [schema and grammars.matcher(json_schema=schema, any_whitespace=False) for schema in REQUESTS.values()]
    ours = generate(GrammarLogitsProcessor(matchers, grammars.vocab_size))

    for schema, tokens in zip(REQUESTS.values(), ours.tolist(), strict=True):
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        if schema:
            assert tokenizer.eos_token_id in tokens
            jsonschema.validate(json.loads(text), schema)
        else:
            assert text[0].isalpha()

    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    compiler, schemas = xgrammar.GrammarCompiler(info), filter(None, REQUESTS.values())
    theirs = XgrammarProcessor([compiler.compile_json_schema(json.dumps(s), any_whitespace=False) for s in schemas])
    rows = [row for row in range(len(REQUESTS)) if row != FREE]

    def all_but_the_free_row(input_ids, scores):  # xgrammar's processor needs a grammar for every row
        scores[rows] = theirs(input_ids[rows], scores[rows])
        return scores

    assert ours.tolist() == generate(all_but_the_free_row).tolist()

"""Record the masks on which `apply_bitmask` is timed: gpt2's, at each step of one JSON document."""

import json
from pathlib import Path

import numpy as np
import xgrammar
from transformers import AutoTokenizer

RECORDING = Path(__file__).parent.parent / "workbench" / "builtin_ops" / "json_masks.npz"

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "priority": {"enum": ["low", "medium", "high"]},
        "estimate_hours": {"type": "integer"},
        "blocked": {"type": "boolean"},
        "labels": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["title", "priority", "estimate_hours", "blocked", "labels"],
}
DOCUMENT = {
    "title": "Replace the worn bearing in pump three",
    "priority": "high",
    "estimate_hours": 12,
    "blocked": False,
    "labels": ["maintenance", "night shift"],
}


def record() -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_json_schema(json.dumps(SCHEMA)))
    tokens = tokenizer.encode(json.dumps(DOCUMENT))
    masks = xgrammar.allocate_token_bitmask(len(tokens), info.vocab_size)
    for step, token in enumerate(tokens):
        matcher.fill_next_token_bitmask(masks, step)
        if not matcher.accept_token(token):
            raise ValueError(f"the schema refuses token {step} of the document")
    return masks.numpy()


if __name__ == "__main__":
    np.savez_compressed(RECORDING, masks=record())

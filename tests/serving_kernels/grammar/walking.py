"""Random walks through a matcher's masks, and the checks of what they produce."""

import json
import warnings

import jsonschema
import numpy as np
import xgrammar

from serving_kernels.grammar import GrammarCache, UnenforcedKeywordWarning

# Every byte, so that a walk can try anything, and tokens that cross the borders between a grammar's rules.
PIECES = ['",', '":', '"}', '"]', '""', 'a"', '"a', '\\"', "\\\\", "\\n", "\\u00", "\\u0061", "\\ud83d", "\\ude00"]
PIECES += ["ab", "abc", "é", "😀", "\u0663", "\xa0", "\u2028", "00", "99", "-0", "02-29", "02-30", "-31", "60", "e9"]
TOKENS = [*(bytes([byte]) for byte in range(256)), *(piece.encode() for piece in PIECES)]
STOP = len(TOKENS)
INFO = xgrammar.TokenizerInfo([*TOKENS, b"<stop>"], stop_token_ids=[STOP])

_RISKY = np.array([*b'"\\\t\n\0ab019-.,/', *range(256, STOP)])
_CLOSING = np.array([*b'"]}', STOP])
_PUNCTUATION = np.array([*b'"]},:@', STOP])


def compiled(schema, cache=None, **options):
    """A matcher, and what its warning lists."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        matcher = (cache or GrammarCache(INFO)).matcher(json_schema=json.dumps(schema), **options)
    ours = [each.message for each in caught if each.category is UnenforcedKeywordWarning]
    assert len(ours) <= 1
    return matcher, ours[0].keywords if ours else ()


def accepts(matcher, text):
    matcher = matcher.fork()
    return matcher.accept_string(text) and matcher.is_completed()


def walk(matcher, random, max_steps=300):
    """The bytes of one output, or None if it has not finished in time."""
    matcher, mask, output = matcher.fork(), xgrammar.allocate_token_bitmask(1, STOP + 1), b""
    patience = random.choice([3, 10, 30, 60])
    for step in range(max_steps):
        matcher.fill_next_token_bitmask(mask)
        allowed = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")[: STOP + 1].astype(bool)
        assert allowed.any(), f"no token can follow {output!r}"
        preferred = _CLOSING if step > patience and random.random() < 0.8 else random.choice([_RISKY, _PUNCTUATION])
        choices = preferred[allowed[preferred]]
        token = int(random.choice(choices if len(choices) and random.random() < 0.7 else allowed.nonzero()[0]))
        assert matcher.accept_token(token)
        if token == STOP:
            return output
        output += TOKENS[token]
    return None


def unreported_errors(schema, value, unenforced):
    """The ways in which `value` violates `schema`, apart from those that involve a keyword of the warning."""

    def keywords(error):
        if error.validator in ("unevaluatedItems", "unevaluatedProperties"):  # whose errors hide their causes
            return reported
        if "additionalProperties" in error.absolute_schema_path and "patternProperties" in reported:
            return reported  # a key that misses its pattern is an additional one
        return {*error.absolute_schema_path}.union(*map(keywords, error.context))

    reported = {each.keyword for each in unenforced}
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    # A validator's paths leave out `$ref`.
    return [] if "$ref" in reported else [e for e in validator.iter_errors(value) if not keywords(e) & reported]

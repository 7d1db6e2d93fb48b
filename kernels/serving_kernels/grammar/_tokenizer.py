"""Read the text of each token from a tokenizer, and check that reading against the tokenizer's own decoding."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import xgrammar

from ..runtime import arguments as check

_SAMPLE = "green tea, 12 cups"
_NON_ASCII_SAMPLE = "a café 緑茶 🍵"
_CHUNK = 256  # tokens that are decoded at once
_MAX_MISREAD_SHARE = 0.01
_NO_TEXT = b"\xff"  # not UTF-8, so only a rule that names the token's id can match it
_BYTES_PER_TOKEN = 160  # roughly what a TokenizerInfo holds: two copies of the text, and its indices


class Tokens:
    """A tokenizer as xgrammar needs it. `info` gives special tokens no text, so that no grammar allows them."""

    def __init__(self, tokenizer: Any, vocab_size: int | None, stop_token_ids: int | Iterable[int] | None) -> None:
        if vocab_size is not None:
            vocab_size = check.integer("vocab_size", vocab_size, 1)
        self.special: dict[int, str] = {}
        if isinstance(tokenizer, xgrammar.TokenizerInfo):
            if vocab_size not in (None, tokenizer.vocab_size):
                raise ValueError(
                    f"vocab_size is {vocab_size} but the TokenizerInfo was made for {tokenizer.vocab_size}"
                )
            vocab_size, own_stops = tokenizer.vocab_size, tokenizer.stop_token_ids
            texts = None if stop_token_ids is None else tokenizer.decoded_vocab
        elif hasattr(tokenizer, "get_vocab"):
            self.special = _special_tokens(tokenizer)
            texts = _read(tokenizer, self.special)
            vocab_size, own_stops = vocab_size or len(texts), _own_stop_tokens(tokenizer)
        else:
            raise TypeError(
                f"tokenizer is {type(tokenizer).__name__} but must be a Hugging Face tokenizer or an "
                "xgrammar.TokenizerInfo"
            )
        own_stops = [token for token in own_stops if token < vocab_size]
        stops = own_stops if stop_token_ids is None else _stop_tokens(stop_token_ids, vocab_size)
        if not stops:
            raise ValueError(
                f"tokenizer has no stop token among its first {vocab_size} ids, so no request could end: pass "
                "stop_token_ids"
            )
        self.special = {
            token: text for token, text in self.special.items() if token < vocab_size and token not in stops
        }
        if texts is None:
            self.info = tokenizer
        else:
            texts = [b"" if token in own_stops else text for token, text in enumerate(texts[:vocab_size])]
            self.info = xgrammar.TokenizerInfo(texts + [b""] * (vocab_size - len(texts)), stop_token_ids=stops)
        self.info_bytes = _BYTES_PER_TOKEN * vocab_size
        self.allowing = functools.lru_cache(maxsize=4)(functools.partial(_allowing, self.info, self.special))


def _allowing(
    info: xgrammar.TokenizerInfo, special: dict[int, str], by_text: frozenset[int], by_id: frozenset[int]
) -> xgrammar.TokenizerInfo:
    """A copy of `info` for a grammar that names some special tokens."""
    texts = info.decoded_vocab
    for token in by_text | by_id:
        texts[token] = special[token].encode() if token in by_text else _NO_TEXT
    return xgrammar.TokenizerInfo(texts, stop_token_ids=info.stop_token_ids)


def _stop_tokens(given: Any, vocab_size: int) -> list[int]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed:
        raise ValueError("stop_token_ids is empty, so no request could end")
    checked = (check.integer("a stop token", token, 0, vocab_size - 1, "an id in the vocabulary") for token in listed)
    return list(dict.fromkeys(checked))


def _own_stop_tokens(tokenizer: Any) -> list[int]:
    """The tokenizer's EOS, or without one, the tokens that xgrammar knows by name as stop tokens."""
    if tokenizer.eos_token_id is not None:
        return [tokenizer.eos_token_id]
    pieces, ids = zip(*tokenizer.get_vocab().items(), strict=True)
    return sorted(ids[i] for i in xgrammar.TokenizerInfo(list(pieces)).stop_token_ids)


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    # `all_special_ids` has only the tokens with a role, such as EOS. Chat markers are often just flagged as special.
    flagged = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return {token: tokenizer.convert_ids_to_tokens(token) for token in tokenizer.all_special_ids} | flagged


def _read(tokenizer: Any, special: dict[int, str]) -> list[bytes]:
    """Try each of xgrammar's ways to read a vocabulary, and keep the one with which the tokenizer agrees."""
    vocabulary = tokenizer.get_vocab()
    pieces = [""] * (max(vocabulary.values()) + 1)
    for piece, token in vocabulary.items():
        pieces[token] = "" if token in special else piece
    sample = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    problem = f"no reading of its tokens {tokenizer.convert_ids_to_tokens(sample)} gives back the text {_SAMPLE!r}"
    for kind in (xgrammar.VocabType.BYTE_LEVEL, xgrammar.VocabType.BYTE_FALLBACK, xgrammar.VocabType.RAW):
        texts = xgrammar.TokenizerInfo(pieces, kind, stop_token_ids=[0]).decoded_vocab
        if b"".join(texts[token] for token in sample).lstrip() != _SAMPLE.encode():
            continue
        decoder = _Decoder(tokenizer, texts, sample)
        non_ascii = [token for token in tokenizer.encode(_NON_ASCII_SAMPLE, add_special_tokens=False) if texts[token]]
        misread = list(decoder.misread([token for token, text in enumerate(texts) if text and _is_utf8(text)]))
        ordinary = set(misread).difference(tokenizer.added_tokens_decoder)
        if len(ordinary) <= _MAX_MISREAD_SHARE * len(texts) and decoder.agrees(non_ascii):
            for token in misread:
                texts[token] = b""  # such as Whisper's timestamps, which decode to nothing
            return texts
        tokens = sorted(ordinary)[:1] or non_ascii
        problem = f"it decodes {[pieces[token] for token in tokens]} to other text than the tokens spell"
    raise ValueError(
        f"tokenizer cannot be used with a grammar, which needs each token to stand for fixed text: {problem}"
    )


class _Decoder:
    def __init__(self, tokenizer: Any, texts: list[bytes], context: list[int]) -> None:
        # Tokens are decoded after some context, because a decoder may drop the space at the start of its output.
        self._decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._texts, self._context, self._prefix = texts, context, self._decode(context)

    def agrees(self, tokens: Sequence[int]) -> bool:
        text = b"".join(self._texts[token] for token in tokens).decode(errors="replace")
        return self._decode([*self._context, *tokens]) == self._prefix + text

    def misread(self, tokens: list[int]) -> Iterator[int]:
        for start in range(0, len(tokens), _CHUNK):
            if not self.agrees(chunk := tokens[start : start + _CHUNK]):
                # If each token is right alone, the tokenizer changes some when they meet, as by merging repeats.
                yield from [token for token in chunk if not self.agrees([token])] or chunk


def _is_utf8(text: bytes) -> bool:
    """A token can hold part of a character, and then has no decoding of its own."""
    return text.decode(errors="ignore").encode() == text

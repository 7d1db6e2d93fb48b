"""Track a matcher's vocabulary size, which xgrammar hides. With a wrong size, a mask bans tokens or allows padding."""

import xgrammar

_SIZE = "_serving_kernels_vocab_size"


def new_matcher(grammar: xgrammar.CompiledGrammar, vocab_size: int) -> xgrammar.GrammarMatcher:
    matcher = xgrammar.GrammarMatcher(grammar)
    setattr(matcher, _SIZE, vocab_size)
    return matcher


def check_size(name: str, matcher: xgrammar.GrammarMatcher, vocab_size: int) -> None:
    """The check is exact for a matcher from `new_matcher`. For any other, only the stop tokens can be checked."""
    if (known := getattr(matcher, _SIZE, vocab_size)) != vocab_size:
        raise ValueError(f"{name} was not made for the vocab_size of {vocab_size}, but for {known}")
    if (last := max(matcher.stop_token_ids, default=0)) >= vocab_size:
        raise ValueError(f"{name} was not made for the vocab_size of {vocab_size}: it stops at token {last}")

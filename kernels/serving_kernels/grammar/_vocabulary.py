"""Track a matcher's vocabulary size, which xgrammar hides. With a wrong size, a mask bans tokens or allows padding."""

import xgrammar


class SizedMatcher(xgrammar.GrammarMatcher):
    """A matcher that knows its vocabulary size, as do its forks."""

    def __init__(self, grammar: xgrammar.CompiledGrammar, vocab_size: int) -> None:
        super().__init__(grammar)
        self._vocab_size = vocab_size

    def fork(self) -> "SizedMatcher":
        forked = super().fork()  # always of xgrammar's own class
        forked.__class__, forked._vocab_size = SizedMatcher, self._vocab_size
        return forked


def check_size(name: str, matcher: xgrammar.GrammarMatcher, vocab_size: int) -> None:
    """The check is exact for a `SizedMatcher`. For any other, only the stop tokens can be checked."""
    if isinstance(matcher, SizedMatcher) and matcher._vocab_size != vocab_size:
        raise ValueError(f"{name} was not made for the vocab_size of {vocab_size}, but for {matcher._vocab_size}")
    if (last := max(matcher.stop_token_ids, default=0)) >= vocab_size:
        raise ValueError(f"{name} was not made for the vocab_size of {vocab_size}: it stops at token {last}")

"""Compiled grammars, shared between requests."""

import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any, NamedTuple

import xgrammar

from ..runtime import arguments as check
from ._limits import check_text
from ._source import Source
from ._vocabulary import new_matcher


class CacheStats(NamedTuple):
    hits: int
    misses: int
    entries: int
    bytes: int


class _Entry(NamedTuple):
    grammar: xgrammar.CompiledGrammar
    bytes: int


class GrammarCache:
    """A thread-safe LRU cache that compiles grammars for one tokenizer and makes matchers from them.

    `tokenizer` is a Hugging Face tokenizer or an `xgrammar.TokenizerInfo`. `vocab_size` is the width of the
    model's logits, where that differs from the tokenizer's size.
    """

    def __init__(
        self, tokenizer: Any, vocab_size: int | None = None, max_entries: int = 1024, max_bytes: int = 2**29
    ) -> None:
        self._max_entries = check.integer("max_entries", max_entries, 0)
        self._max_bytes = check.integer("max_bytes", max_bytes, 0, sys.maxsize)
        self._tokenizer = _tokenizer_info(tokenizer, vocab_size)
        self._lock = threading.Lock()  # never held during a compile
        self._entries: OrderedDict[Source, _Entry] = OrderedDict()  # least recently used first
        self._compiling: dict[Source, Future[xgrammar.CompiledGrammar]] = {}
        self._hits = self._misses = self._entry_bytes = 0
        # The compiler's own caches hold grammars that are also entries here (shared), and the masks of single rules.
        self._shared_bytes = self._rule_bytes = 0
        self._reset_compiler()

    @property
    def vocab_size(self) -> int:
        """The vocabulary size that the matchers are made for. Pass it to `GrammarBatch`."""
        return self._tokenizer.vocab_size

    def matcher(
        self,
        *,
        json_schema: str | dict[str, Any] | None = None,
        regex: str | None = None,
        ebnf: str | None = None,
        **options: Any,
    ) -> xgrammar.GrammarMatcher:
        """Return a new matcher for exactly one of `json_schema`, `regex` and `ebnf`. A bad grammar raises ValueError.

        The options are xgrammar's: `any_whitespace`, `indent`, `separators`, `strict_mode`,
        `max_whitespace_cnt` and `any_order` for a schema, and `root_rule_name` for EBNF.
        """
        source = Source.from_arguments({"json_schema": json_schema, "regex": regex, "ebnf": ebnf}, options)
        return new_matcher(self._grammar(source), self.vocab_size)

    def stats(self) -> CacheStats:
        """Return the cache's `hits`, `misses`, `entries` and `bytes`. Waiting for another thread's compile is a hit."""
        with self._lock:
            return CacheStats(self._hits, self._misses, len(self._entries), self._entry_bytes + self._rule_bytes)

    def _grammar(self, source: Source) -> xgrammar.CompiledGrammar:
        with self._lock:
            if entry := self._entries.get(source):
                self._hits += 1
                self._entries.move_to_end(source)
                return entry.grammar
            if pending := self._compiling.get(source):
                self._hits += 1
            else:
                self._misses += 1
                future = self._compiling[source] = Future()
        if pending:
            return pending.result()
        try:
            grammar = self._compile(source)
        except BaseException as error:
            future.set_exception(error)
            raise
        else:
            future.set_result(grammar)
            return grammar
        finally:
            with self._lock:
                del self._compiling[source]

    def _compile(self, source: Source) -> xgrammar.CompiledGrammar:
        check_text(source.kind, source.text)
        compiler = self._compiler
        try:
            grammar = source.compile(compiler)
        except BaseException:
            with self._lock:
                self._reset_compiler()  # the old compiler would keep the failed grammar in its cache
            raise
        with self._lock:
            self._insert(source, grammar, compiler)
        return grammar

    def _insert(self, source: Source, grammar: xgrammar.CompiledGrammar, compiler: xgrammar.GrammarCompiler) -> None:
        size = grammar.memory_size_bytes + 2 * sys.getsizeof(source.text)  # the compiler has a copy of the text
        if size > self._max_bytes:
            self._reset_compiler()
            return
        self._entries[source] = _Entry(grammar, size)
        self._entry_bytes += size
        if compiler is self._compiler:
            self._shared_bytes += grammar.memory_size_bytes
            self._rule_bytes = max(compiler.get_cache_size_bytes() - self._shared_bytes, 0)
        if len(self._entries) > self._max_entries or self._entry_bytes + self._rule_bytes > self._max_bytes:
            self._evict(size)

    def _evict(self, newest_bytes: int) -> None:
        """Free an eighth of the cache at once, since every eviction also drops the compiler's cache of rule masks."""
        entries = self._max_entries - self._max_entries // 8
        size = max(self._max_bytes - self._max_bytes // 8, newest_bytes)
        while len(self._entries) > entries or self._entry_bytes > size:
            self._entry_bytes -= self._entries.popitem(last=False)[1].bytes
        self._reset_compiler()

    def _reset_compiler(self) -> None:
        """Drop xgrammar's two inner caches, without disturbing a compile that is using them.

        One holds the masks of single rules, and makes a new schema several times quicker to compile. The other
        holds whole grammars. They are switched on together, and xgrammar's own limit on them counts neither
        entries nor failures and can be overshot. So a compiler lives only while all its grammars are entries here.
        """
        self._compiler = xgrammar.GrammarCompiler(self._tokenizer)
        self._shared_bytes = self._rule_bytes = 0


def _tokenizer_info(tokenizer: Any, vocab_size: int | None) -> xgrammar.TokenizerInfo:
    if vocab_size is not None:
        vocab_size = check.integer("vocab_size", vocab_size, 1)
    if isinstance(tokenizer, xgrammar.TokenizerInfo):
        if vocab_size not in (None, tokenizer.vocab_size):
            raise ValueError(f"vocab_size is {vocab_size} but the TokenizerInfo was made for {tokenizer.vocab_size}")
        info = tokenizer
    elif hasattr(tokenizer, "get_vocab"):
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    else:
        raise TypeError(
            f"tokenizer is {type(tokenizer).__name__} but must be a Hugging Face tokenizer or an xgrammar.TokenizerInfo"
        )
    if not info.stop_token_ids:  # xgrammar silently drops the stop tokens that `vocab_size` cuts off
        raise ValueError(f"tokenizer has no stop token among its first {info.vocab_size} ids, so no request could end")
    return info

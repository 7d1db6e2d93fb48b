"""Compiled grammars, shared between requests."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import xgrammar

from ..runtime import arguments as check
from . import _named_tokens, _timeout, _unenforced
from ._source import Prepared, Source
from ._tokenizer import Tokens
from ._vocabulary import SizedMatcher

_MAX_TIMEOUT = 86_400


class CacheStats(NamedTuple):
    hits: int
    misses: int
    entries: int
    bytes: int


class _Entry(NamedTuple):
    grammar: xgrammar.CompiledGrammar
    unenforced: tuple[_unenforced.Unenforced, ...]
    bytes: int


class GrammarCache:
    """A thread-safe LRU cache that compiles grammars for one tokenizer and makes matchers from them.

    `tokenizer` is a Hugging Face tokenizer or an `xgrammar.TokenizerInfo`. `vocab_size` is the width of the
    model's logits, where that differs from the tokenizer's size. `stop_token_ids` are the tokens that end a request,
    by default the tokenizer's EOS.

    A grammar above `max_text_bytes` or `max_complexity` is refused before it compiles. With `compile_timeout`, each
    compile runs in a process of its own, which is killed after that many seconds.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int | None = None,
        max_entries: int = 1024,
        max_bytes: int = 2**29,
        *,
        stop_token_ids: int | Iterable[int] | None = None,
        max_text_bytes: int = 2**18,
        max_complexity: int = 200_000,
        compile_timeout: float | None = None,
    ) -> None:
        self._max_entries = check.integer("max_entries", max_entries, 0)
        self._max_bytes = check.integer("max_bytes", max_bytes, 0, sys.maxsize)
        self._max_text_bytes = check.integer("max_text_bytes", max_text_bytes, 1, sys.maxsize)
        self._max_complexity = check.integer("max_complexity", max_complexity, 1, sys.maxsize)
        self._timeout = None if compile_timeout is None else check.number("compile_timeout", compile_timeout)
        if self._timeout is not None and not 0 < self._timeout <= _MAX_TIMEOUT:
            raise ValueError(f"compile_timeout is {compile_timeout} but must be above 0 and at most {_MAX_TIMEOUT}")
        self._tokens = Tokens(tokenizer, vocab_size, stop_token_ids)
        self._lock = threading.Lock()  # never held during a compile
        self._entries: OrderedDict[Source, _Entry] = OrderedDict()  # least recently used first
        self._compiling: dict[Source, Future[_Entry]] = {}
        self._hits = self._misses = self._entry_bytes = 0
        # The compiler's own caches hold grammars that are also entries here (shared), and the masks of single rules.
        self._shared_bytes = self._rule_bytes = 0
        self._reset_compiler()

    @property
    def vocab_size(self) -> int:
        """The vocabulary size that the matchers are made for. Pass it to `GrammarBatch`."""
        return self._tokens.info.vocab_size

    def matcher(
        self,
        *,
        json_schema: str | dict[str, Any] | None = None,
        regex: str | None = None,
        ebnf: str | None = None,
        on_unenforced: str = "warn",
        **options: Any,
    ) -> xgrammar.GrammarMatcher:
        """Return a new matcher for exactly one of `json_schema`, `regex` and `ebnf`. A bad grammar raises ValueError.

        If a schema has keywords that are not enforced, each call gives one `UnenforcedKeywordWarning`. Set
        `on_unenforced` to "error" for a ValueError instead, or to "ignore". A compile that outlasts the cache's
        `compile_timeout` raises TimeoutError.

        The other options are xgrammar's: `any_whitespace`, `indent`, `separators`, `strict_mode`,
        `max_whitespace_cnt` and `any_order` for a schema, and `root_rule_name` for EBNF.
        """
        check.one_of("on_unenforced", on_unenforced, ("warn", "error", "ignore"))
        grammars = {"json_schema": json_schema, "regex": regex, "ebnf": ebnf}
        entry = self._entry(Source.from_arguments(grammars, options, self._max_text_bytes))
        # Reporting here, and not in the compile, reaches every caller, also on a hit and in a thread that waited.
        _unenforced.report(entry.unenforced, on_unenforced, sys._getframe(1))
        return SizedMatcher(entry.grammar, self.vocab_size)

    def stats(self) -> CacheStats:
        """Return the cache's `hits`, `misses`, `entries` and `bytes`. Waiting for another thread's compile is a hit."""
        with self._lock:
            return CacheStats(self._hits, self._misses, len(self._entries), self._entry_bytes + self._rule_bytes)

    def _entry(self, source: Source) -> _Entry:
        with self._lock:
            if entry := self._entries.get(source):
                self._hits += 1
                self._entries.move_to_end(source)
                return entry
            if pending := self._compiling.get(source):
                self._hits += 1
            else:
                self._misses += 1
                future = self._compiling[source] = Future()
        if pending:
            return pending.result()
        try:
            entry = self._compile(source)
        except BaseException as error:
            future.set_exception(error)
            raise
        else:
            future.set_result(entry)
            return entry
        finally:
            with self._lock:
                del self._compiling[source]

    def _compile(self, source: Source) -> _Entry:
        prepared = source.prepare(self._max_text_bytes, self._max_complexity)
        named = _named_tokens.named(self._tokens.special, prepared.literals, prepared.token_ids)
        size, compiler = 2 * sys.getsizeof(source.text), None  # the compiler has a copy of the text
        if any(named):
            grammar = self._compile_apart(prepared, self._tokens.allowing(*named))
            size += self._tokens.info_bytes
        elif self._timeout is not None:
            grammar = self._compile_apart(prepared, self._tokens.info)
        else:
            compiler = self._compiler
            try:
                grammar = prepared.compile(compiler)
            except BaseException:
                with self._lock:
                    self._reset_compiler()  # the old compiler would keep the failed grammar in its cache
                raise
        size += sum(sys.getsizeof(field) for keyword in prepared.unenforced for field in keyword)
        entry = _Entry(grammar, prepared.unenforced, size + grammar.memory_size_bytes)
        with self._lock:
            self._insert(source, entry, compiler)
        return entry

    def _compile_apart(self, prepared: Prepared, info: xgrammar.TokenizerInfo) -> xgrammar.CompiledGrammar:
        """Use a new compiler. The shared one has other tokens, or has locks that a forked process may find held."""

        def compiled() -> xgrammar.CompiledGrammar:
            return prepared.compile(xgrammar.GrammarCompiler(info))

        if self._timeout is None:
            return compiled()
        serialized = _timeout.run(prepared.source.kind, lambda: compiled().serialize_json(), self._timeout)
        return xgrammar.CompiledGrammar.deserialize_json(serialized, info)

    def _insert(self, source: Source, entry: _Entry, compiler: xgrammar.GrammarCompiler | None) -> None:
        size = entry.bytes
        if size > self._max_bytes:
            self._reset_compiler()
            return
        self._entries[source] = entry
        self._entry_bytes += size
        if compiler is not None and compiler is self._compiler:
            self._shared_bytes += entry.grammar.memory_size_bytes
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
        self._compiler = xgrammar.GrammarCompiler(self._tokens.info)
        self._shared_bytes = self._rule_bytes = 0

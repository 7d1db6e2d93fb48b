"""The limits that a caller can set on a compile: its size, its complexity and its time."""

import os
import signal

import pytest
import xgrammar

from serving_kernels.grammar import GrammarCache, UnenforcedKeywordWarning
from tests.serving_kernels.grammar.walking import INFO, accepts


def optional(count, **keywords):
    return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}, **keywords}


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ({"json_schema": optional(1000)}, "optional properties"),
        ({"json_schema": optional(100, maxProperties=50)}, "optional properties"),
        ({"json_schema": {"anyOf": [optional(300)] * 5}}, "optional properties"),
        ({"json_schema": {"enum": [f"word {i}" for i in range(17_000)]}}, "enum and const values"),
        ({"json_schema": {"type": "string", "pattern": "((.{9}a){99}b){99}"}}, "patterns"),
        ({"json_schema": {"type": "string", "minLength": 100_000}}, "string lengths"),
        ({"regex": "." * 5000}, "character classes"),
        ({"ebnf": f'root ::= "{"a" * 200_000}"'}, "length"),
    ],
)
def test_a_complex_grammar_is_refused_before_it_compiles(monkeypatch, grammar, cause):
    cache = GrammarCache(INFO)
    monkeypatch.setattr(xgrammar, "Grammar", None)
    for method in ("compile_json_schema", "compile_regex", "compile_grammar"):
        monkeypatch.delattr(xgrammar.GrammarCompiler, method)
    with pytest.raises(ValueError, match=f"mostly from its {cause}, but the limit is 200000: .* max_complexity"):
        cache.matcher(**grammar)


def test_the_limits_can_be_raised():
    schema = {"anyOf": [{"const": 1}, {"const": "a" * 2000}]}
    with pytest.raises(ValueError, match="the limit is 2000"):
        GrammarCache(INFO, max_complexity=2000).matcher(json_schema=schema)
    assert accepts(GrammarCache(INFO, max_complexity=2100).matcher(json_schema=schema), "1")
    assert accepts(GrammarCache(INFO, max_text_bytes=2**19).matcher(json_schema='{"const": 1}'.ljust(2**19)), "1")


def test_many_tools_are_within_the_default_limit():
    tools = [optional(12, required=["p0"], description="A tool. " * 40) for _ in range(128)]
    assert accepts(GrammarCache(INFO).matcher(json_schema={"anyOf": tools}), '{"p0": null, "p11": null}')


@pytest.fixture
def children(monkeypatch):
    """The ids of the processes that are forked."""
    fork, ids = os.fork, []

    def recording_fork():
        ids.append(fork())
        return ids[-1]

    monkeypatch.setattr(os, "fork", recording_fork)
    return ids


def test_a_timeout_kills_the_compile(children):
    cache = GrammarCache(INFO, max_complexity=10**9, compile_timeout=0.2)
    with pytest.raises(TimeoutError, match=r"json_schema did not compile within the compile_timeout of 0\.2 seconds"):
        cache.matcher(json_schema=optional(3000))  # which takes minutes
    with pytest.raises(ProcessLookupError):
        os.kill(*children, 0)
    assert cache.stats().entries == 0


def test_a_compile_within_its_timeout_is_like_any_other(children):
    cache = GrammarCache(INFO, compile_timeout=60)
    for _ in range(2):
        with pytest.warns(UnenforcedKeywordWarning, match="not at #"):
            matcher = cache.matcher(json_schema={"type": "string", "maxLength": 2, "not": {"const": ""}})
        assert [matcher.accept_token(byte) for byte in b'"\\nab"'] == [True] * 4 + [False, True]
    assert (len(children), cache.stats()[:3]) == (1, (1, 1, 1))
    with pytest.raises(ValueError, match=r"regex does not compile: .*not closed"):
        cache.matcher(regex="a(")


def test_a_compiler_that_dies_is_reported(monkeypatch):
    cache, parent = GrammarCache(INFO, compile_timeout=60), os.getpid()

    def die(*_):
        assert os.getpid() != parent
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(xgrammar.GrammarCompiler, "compile_regex", die)
    with pytest.raises(ValueError, match="the compiler's process died"):
        cache.matcher(regex="a")

import ctypes
import functools
import gc
import json
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xgrammar

from serving_kernels.grammar import GrammarCache, UnenforcedKeywordWarning
from tests.support import python, wait_until

ASCII = [*map(chr, range(32, 127)), "\n"]
PAIR = {"type": "object", "properties": {"a": {"type": "null"}, "b": {"type": "null"}}, "required": ["a", "b"]}
PATIENCE = 60  # seconds, after which a test that would hang fails


def tokenizer(tokens=ASCII):
    return xgrammar.TokenizerInfo([*tokens, "<eos>"], stop_token_ids=[len(tokens)])


def matches(matcher, text):
    return matcher.accept_string(text) and matcher.is_completed()


def allowed(matcher, vocab_size):
    mask = xgrammar.allocate_token_bitmask(1, vocab_size)
    matcher.fill_next_token_bitmask(mask)
    words = mask[0].tolist()
    return [token for token in range(vocab_size) if words[token // 32] >> token % 32 & 1]


def choice(words, tag=""):
    return {"enum": [f"{tag} word {i}" for i in range(words)]}


@pytest.fixture
def grammars():
    return GrammarCache(tokenizer())


@pytest.fixture
def compiler(monkeypatch):
    """xgrammar's compiler, which lists what it is given and can be held up on the texts in `gates`."""

    class Watched(xgrammar.GrammarCompiler):
        __hash__ = object.__hash__

        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.alive.add(self)

        def compile_regex(self, regex):
            self.texts.append(regex)
            assert regex not in self.gates or self.gates[regex].wait(PATIENCE)
            return super().compile_regex(regex)

        def compile_json_schema(self, schema, **options):
            self.texts.append(schema)
            assert schema not in self.gates or self.gates[schema].wait(PATIENCE)
            return super().compile_json_schema(schema, **options)

        def compile_grammar(self, ebnf, **options):
            self.texts.append(ebnf)
            return super().compile_grammar(ebnf, **options)

    Watched.alive, Watched.texts, Watched.gates = weakref.WeakSet(), [], {}
    monkeypatch.setattr(xgrammar, "GrammarCompiler", Watched)
    return Watched


def test_xgrammar_loads_only_when_a_class_is_asked_for():
    script = """
import sys, serving_kernels.grammar as grammar
assert {"GrammarBatch", "GrammarCache", "GrammarLogitsProcessor"} <= set(dir(grammar))
assert not hasattr(grammar, "Missing") and not {"xgrammar", "transformers"} & set(sys.modules)
"""
    python("-c", script)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ({"json_schema": PAIR}, '{"a": null, "b": null}', '{"a": null}'),
        ({"json_schema": '{"type": "integer"}'}, "-12", "1.5"),
        ({"json_schema": {}}, '[1, {"x": "y"}]', "[1,]"),
        ({"json_schema": {"const": 'é ::= | (= "\n'}}, r'"é ::= | (= \"\n"', '"e"'),
        ({"json_schema": {"type": "object", "properties": {"n": {"$ref": "#"}}}}, '{"n": {"n": {}}}', '{"n": 1}'),
        ({"json_schema": {"type": "string", "pattern": "^[a-c]{2,3}$"}}, '"abc"', '"a"'),
        ({"json_schema": {"type": "string", "format": "date"}}, '"2024-02-01"', '"2024-13-01"'),
        ({"regex": r"\d{3}-[a-z]+"}, "123-ab", "12-ab"),
        ({"regex": ""}, "", "a"),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, "((x))", "((x)"),
        ({"ebnf": 'root ::= root "a" | "b"'}, "baa", "ab"),
    ],
)
def test_each_kind_of_grammar(grammars, grammar, good, bad):
    assert matches(grammars.matcher(**grammar), good)
    assert not matches(grammars.matcher(**grammar), bad)
    assert grammars.stats()[:3] == (1, 1, 1)


def test_every_request_gets_a_fresh_matcher(compiler):
    grammars = GrammarCache(tokenizer("abc"))
    first = grammars.matcher(regex="ab")
    assert first.accept_token(0)
    assert (allowed(grammars.matcher(regex="ab"), 4), allowed(first, 4)) == ([0], [1])
    assert compiler.texts == ["ab"]


def test_a_hugging_face_tokenizer_and_a_padded_vocabulary():
    from transformers import AutoTokenizer

    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert GrammarCache(gpt2).vocab_size == 50257
    with pytest.raises(ValueError, match="no stop token among its first 50000 ids"):
        GrammarCache(gpt2, vocab_size=50000)
    grammars = GrammarCache(gpt2, vocab_size=50304)
    matcher = grammars.matcher(regex=" yes[^!]*")
    assert all(matcher.accept_token(token) for token in gpt2.encode(" yes please"))
    assert (grammars.vocab_size, allowed(matcher, 50304)[-1]) == (50304, gpt2.eos_token_id)


def test_the_key_has_the_content(grammars):
    assert matches(grammars.matcher(json_schema={"type": "boolean"}), "true")
    assert matches(grammars.matcher(json_schema={"type": "integer"}), "7")
    assert not matches(grammars.matcher(json_schema={"type": "integer"}), "true")


def test_the_key_has_the_kind(grammars):
    grammars.matcher(json_schema='{"type":"boolean"}')
    with pytest.raises(ValueError, match="ebnf does not compile"):
        grammars.matcher(ebnf='{"type":"boolean"}')
    assert matches(grammars.matcher(json_schema="true"), "7")
    assert not matches(grammars.matcher(regex="true"), "7")
    assert grammars.stats().hits == 0


def test_the_key_has_the_tokenizer():
    caches = [GrammarCache(tokenizer("ab")), GrammarCache(tokenizer("ba"))]
    assert [allowed(grammars.matcher(regex="a"), 3) for grammars in caches] == [[0], [1]]


@pytest.mark.parametrize(
    ("grammar", "option", "text"),
    [
        ({"json_schema": PAIR}, {"any_whitespace": False}, '{ "a": null, "b": null}'),
        ({"json_schema": PAIR}, {"max_whitespace_cnt": 1}, '{  "a": null, "b": null}'),
        ({"json_schema": PAIR}, {"strict_mode": False}, '{"a": null, "b": null, "c": 1}'),
        ({"json_schema": PAIR}, {"any_order": True}, '{"b": null, "a": null}'),
        ({"json_schema": PAIR, "any_whitespace": False}, {"indent": 1}, '{\n "a": null,\n "b": null\n}'),
        ({"json_schema": PAIR, "any_whitespace": False}, {"separators": [",", ":"]}, '{"a":null,"b":null}'),
        ({"ebnf": 'root ::= "x"\nother ::= "y"'}, {"root_rule_name": "other"}, "y"),
    ],
)
@pytest.mark.filterwarnings("ignore::serving_kernels.grammar.UnenforcedKeywordWarning")
def test_the_key_has_each_option(grammars, grammar, option, text):
    assert matches(grammars.matcher(**grammar), text) != matches(grammars.matcher(**grammar, **option), text)
    assert grammars.stats()[:3] == (0, 2, 2)


def test_the_key_has_the_order_of_properties(grammars):
    swapped = PAIR | {"properties": dict(reversed(PAIR["properties"].items()))}
    assert not matches(grammars.matcher(json_schema=PAIR), '{"b": null, "a": null}')
    assert matches(grammars.matcher(json_schema=swapped), '{"b": null, "a": null}')


def test_a_dict_that_changes_is_a_new_grammar(grammars):
    schema = {"const": 1}
    grammars.matcher(json_schema=schema)
    schema["const"] = True  # equal to 1 in Python
    assert matches(grammars.matcher(json_schema=schema), "true")


def test_spelling_out_a_default_is_a_hit(grammars):
    grammars.matcher(json_schema=PAIR)
    grammars.matcher(json_schema=json.dumps(PAIR), indent=None, any_whitespace=True)
    stats = grammars.stats()
    assert (stats.hits, stats.misses, stats.entries) == (1, 1, 1)


def test_both_limits_hold_and_the_entry_in_use_stays(compiler):
    grammars = GrammarCache(tokenizer(), max_entries=4, max_bytes=2**20)
    held = grammars.matcher(json_schema={"const": 1})
    for i in range(2, 500):
        grammars.matcher(json_schema={"const": 0})
        grammars.matcher(json_schema={"const": i})
        assert grammars.stats().entries <= 4
    assert compiler.texts.count('{"const": 0}') == 1
    assert matches(held, "1")
    grammars.matcher(json_schema={"const": 1})
    assert compiler.texts.count('{"const": 1}') == 2

    assert matches(grammars.matcher(json_schema=choice(1000)), '" word 999"')
    assert grammars.stats().entries == 4
    assert grammars.stats().bytes <= 2**20
    assert sum(inner.get_cache_size_bytes() for inner in compiler.alive) <= 2**20
    grammars.matcher(json_schema={"const": 0})
    assert compiler.texts.count('{"const": 0}') == 1


def test_the_byte_limit_covers_xgrammars_own_cache(compiler):
    grammars, sizes = GrammarCache(tokenizer(), max_bytes=200_000), []
    for i in range(60):
        grammars.matcher(json_schema=choice(10, i))
        sizes.append(grammars.stats().bytes)
        assert sum(inner.get_cache_size_bytes() for inner in compiler.alive) <= sizes[-1]
    assert 150_000 < max(sizes) <= 200_000
    assert 1 < grammars.stats().entries < 60


@pytest.mark.parametrize("limit", ["max_entries", "max_bytes"])
def test_a_limit_of_zero_keeps_nothing(limit):
    grammars = GrammarCache(tokenizer(), **{limit: 0})
    assert all(matches(grammars.matcher(regex="a"), "a") for _ in range(2))
    assert grammars.stats() == (0, 2, 0, 0)


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or a leak could hide in what earlier tests have freed
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_is_flat_over_10_000_schemas():
    grammars = GrammarCache(tokenizer(), max_entries=64)
    for i in range(10_000):
        if i == 1000:
            early = resident_bytes()
        grammars.matcher(json_schema={"const": i})
    assert grammars.stats().misses == 10_000
    assert resident_bytes() - early < 2**22  # keeping them all takes ten times that


@pytest.mark.parametrize("regex", ["ab", "a("])
def test_threads_that_ask_for_one_grammar_compile_it_once(compiler, regex):
    grammars = GrammarCache(tokenizer())
    gate = compiler.gates[regex] = threading.Event()
    with ThreadPoolExecutor(8) as pool:
        requests = [pool.submit(grammars.matcher, regex=regex) for _ in range(8)]
        wait_until(lambda: sum(grammars.stats()[:2]) == 8)
        gate.set()
    assert compiler.texts == [regex]
    if regex == "ab":
        assert all(matches(request.result(), "ab") for request in requests)
        assert grammars.stats()[:3] == (7, 1, 1)
    else:
        assert all(isinstance(request.exception(), ValueError) for request in requests)
        assert grammars.stats().entries == 0


def test_a_thread_that_waits_for_a_compile_hears_of_unenforced_keywords(compiler):
    grammars, schema = GrammarCache(tokenizer()), {"const": 1, "not": {}}
    gate = compiler.gates['{"const": 1}'] = threading.Event()
    with pytest.warns(UnenforcedKeywordWarning) as caught, ThreadPoolExecutor(3) as pool:  # noqa: PT031
        requests = []
        for action in ("error", "warn", "warn"):
            requests.append(pool.submit(grammars.matcher, json_schema=schema, on_unenforced=action))
            wait_until(lambda: sum(grammars.stats()[:2]) == len(requests))
        gate.set()
    assert (len(caught), len(compiler.texts)) == (2, 1)
    assert [type(request.exception()) for request in requests] == [ValueError, type(None), type(None)]


def test_a_slow_compile_holds_up_no_other_grammar(compiler):
    grammars = GrammarCache(tokenizer(), max_entries=1)
    gate = compiler.gates["slow"] = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(grammars.matcher, regex="slow")
        wait_until(lambda: compiler.texts)
        assert all(matches(grammars.matcher(regex=regex), regex) for regex in "aab")
        gate.set()
    assert matches(slow.result(), "slow")


def test_threads_get_their_own_grammars_while_entries_are_evicted():
    grammars, numbers = GrammarCache(tokenizer(), max_entries=3), [i * i % 13 for i in range(300)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: matches(grammars.matcher(json_schema={"const": n}), str(n)), numbers))
    hits, misses, entries, _ = grammars.stats()
    assert (hits + misses, entries) == (300, 3)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({"json_schema": '{"type": '}, "json_schema is not JSON: Expecting value"),
        ({"json_schema": {"type": "colour"}}, 'json_schema does not compile: Unsupported type "colour"'),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "json_schema does not compile: Cannot find field"),
        ({"json_schema": '{"const": 1e999}'}, r"json_schema does not compile: \w"),
        ({"regex": "a("}, "regex does not compile: Regex parsing error.*not closed"),
        ({"regex": "a\0b"}, "regex has a NUL character at position 1"),
        ({"regex": "a\ud800"}, "regex has a lone surrogate at position 1"),
        ({"ebnf": "root ::= gone"}, 'ebnf does not compile: .*"gone" is not defined'),
        ({"ebnf": 'root ::= "a" root'}, "ebnf has a part that can never end: rule root"),
        ({"ebnf": 'root ::= "a" | "b" loop\nloop ::= "c" loop'}, "ebnf has a part that can never end: rule loop"),
        ({"json_schema": {"properties": {"n": {"$ref": "#"}}, "required": ["n"]}}, "json_schema .* can never end"),
        ({"regex": "((a{1000}){1000}){1000}"}, "regex has a part whose shortest match is above the limit"),
        ({"json_schema": {"type": "string", "minLength": 10**9}}, "json_schema has a part whose shortest match"),
    ],
)
def test_a_bad_grammar_is_explained_and_not_kept(grammars, grammar, message):
    grammars.matcher(regex="good")
    for _ in range(2):
        with pytest.raises(ValueError, match=f"^{message}"):
            grammars.matcher(**grammar)
    assert matches(grammars.matcher(regex="good"), "good")
    assert grammars.stats()[:3] == (1, 3, 1)


def test_xgrammar_does_not_keep_a_bad_grammar_either(compiler):
    grammars = GrammarCache(tokenizer())
    with pytest.raises(ValueError, match="never end"):
        grammars.matcher(ebnf='root ::= "a" root')
    gc.collect()
    assert [inner.get_cache_size_bytes() for inner in compiler.alive] == [0]


def nested(levels, copies=1):
    return functools.reduce(lambda inner, _: {"items": inner} if copies == 1 else [inner] * copies, range(levels), {})


def circular():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({"regex": "a" * (2**18 + 1)}, "longer than the limit of 262144 bytes"),
        ({"regex": "é" * (2**17 + 1)}, "longer than the limit of 262144 bytes"),
        ({"json_schema": {"enum": nested(60, copies=2)}}, "longer than the limit of 262144 bytes"),
        ({"json_schema": nested(128)}, "deeper than the limit of 128"),
        ({"json_schema": circular()}, "contains itself"),
        ({"json_schema": "[" * 100_000}, "deeper than the limit of 128"),
        ({"json_schema": {"pattern": "(" * 129}}, "a pattern in json_schema nests deeper"),
        ({"json_schema": {"patternProperties": {"(" * 129: {}}}}, "a pattern in json_schema nests deeper"),
        ({"json_schema": {"anyOf": [{"$ref": f"#/{i}"} for i in range(2000)]}}, r"2000 different \$refs"),
        ({"json_schema": {"maxProperties": 2**32 + 1}}, "maxProperties above the limit"),
        ({"regex": "(" * 129 + ")" * 129}, "deeper than the limit of 128"),
        ({"regex": "a{4294967297}"}, "count above the limit of 100000"),
        ({"regex": "a+*+*"}, "more quantifiers in a row"),
        ({"ebnf": "root ::= " + "(" * 129}, "deeper than the limit of 128"),
        ({"ebnf": 'root ::= "a"{1, 100001}'}, "count above the limit of 100000"),
        ({"ebnf": 'root ::= Regex("' + r"\x28" * 129 + '")'}, "a Regex in ebnf nests deeper"),
    ],
)
def test_a_grammar_past_a_limit_never_reaches_the_compiler(compiler, grammar, message):
    with pytest.raises(ValueError, match=message):
        GrammarCache(tokenizer()).matcher(**grammar)
    assert compiler.texts == []


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ({"json_schema": '{"const": 1}'.ljust(2**18)}, "1"),
        ({"json_schema": nested(127)}, "[[]]"),
        ({"json_schema": {"const": "[" * 200}}, json.dumps("[" * 200)),
        ({"regex": "(" * 128 + "a" + ")" * 128}, "a"),
        ({"regex": r"\(" * 200 + "[(]" * 200}, "(" * 400),
        ({"regex": "a{1,100000}"}, "aaa"),
        ({"ebnf": f'# {"(" * 200}\nroot ::= "{"(" * 200}"'}, "(" * 200),
    ],
    ids=range(7),
)
def test_a_grammar_within_the_limits_compiles(grammars, grammar, text):
    assert matches(grammars.matcher(**grammar), text)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "exactly one of .* not none"),
        ({"regex": "a", "ebnf": "b"}, TypeError, "not regex and ebnf"),
        ({"regex": "a", "on_unenforced": True}, ValueError, "on_unenforced is True but must be 'warn' or"),
        ({"regex": b"a"}, TypeError, "regex is bytes"),
        ({"json_schema": [1]}, TypeError, "json_schema is list"),
        ({"json_schema": {"enum": {1}}}, TypeError, "json_schema is not JSON"),
        ({"json_schema": {"const": float("nan")}}, ValueError, "json_schema is not JSON"),
        ({"regex": "a", "indent": 2}, TypeError, "indent is not an option of regex"),
        ({"json_schema": {}, "indent": -1}, ValueError, "indent is -1"),
        ({"json_schema": {}, "strict_mode": None}, TypeError, "strict_mode is NoneType"),
        ({"json_schema": {}, "max_whitespace_cnt": 0}, ValueError, "max_whitespace_cnt is 0"),
        ({"json_schema": {}, "separators": ",:"}, TypeError, "must be two strings"),
        ({"json_schema": {}, "separators": (";", "=")}, ValueError, "a comma and a colon"),
    ],
)
def test_bad_requests(grammars, arguments, error, message):
    with pytest.raises(error, match=message):
        grammars.matcher(**arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer is str"),
        ({"vocab_size": 5}, ValueError, "vocab_size is 5 but the TokenizerInfo was made for 3"),
        ({"tokenizer": xgrammar.TokenizerInfo(["a"])}, ValueError, "no stop token"),
        ({"max_entries": -1}, ValueError, "max_entries is -1"),
        ({"max_complexity": 0}, ValueError, "max_complexity is 0"),
        ({"compile_timeout": 0}, ValueError, "compile_timeout is 0"),
        ({"max_bytes": 1e6}, TypeError, "max_bytes is float"),
    ],
)
def test_bad_settings(arguments, error, message):
    with pytest.raises(error, match=message):
        GrammarCache(**{"tokenizer": tokenizer("ab")} | arguments)

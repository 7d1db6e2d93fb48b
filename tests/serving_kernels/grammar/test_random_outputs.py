"""A finished output is valid JSON, and satisfies its schema apart from the keywords that the warning names."""

import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from serving_kernels.grammar import GrammarCache
from tests.serving_kernels.grammar.walking import INFO, compiled, unreported_errors, walk

CACHE = GrammarCache(INFO)
FORMATS = ["date", "time", "date-time", "duration", "email", "ipv4", "ipv6", "uuid", "uri", "uri-reference"]
FORMATS += ["json-pointer"]  # not relative-json-pointer: jsonschema rejects valid ones, such as "100"


def some(**keywords):
    return st.fixed_dictionaries({}, optional=keywords)


def merged(*parts):
    return st.tuples(*parts).map(lambda dicts: {key: value for each in dicts for key, value in each.items()})


def typed(name, **keywords):
    return merged(st.just({"type": name}), some(**keywords))


def one_of_these(**keywords):
    return st.one_of([st.fixed_dictionaries({name: values}) for name, values in keywords.items()])


counts = st.integers(0, 4)
names = st.sampled_from(["a", "b", "ab", "", "éa", 'q"', "\\", "a/b", "\n", "😀", "title"])
numbers = st.integers(-20, 20) | st.integers(-(2**64), 2**64) | st.floats(-100, 100) | st.floats(-1e20, 1e20)
scalars = st.none() | st.booleans() | numbers | names | st.text(max_size=3)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(names, scalars, max_size=2)
types = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])

ATOMS = ["a", "b", "é", "😀", '"', r"\\", r"\n", "\t", ".", r"\.", "/", r"\d", r"\D", r"\w", r"\s", r"\S", "[^a]"]
ATOMS += ["[ -~]", r"[\s\S]", r"[^\W_]", r'["\\]', r"[\x00-\x1f]", "[à-ü]", "^", "$", r"\b", "(?=a)", "(?!a)", "()"]
quantifiers = st.sampled_from(["*", "+", "?", "{2}", "{1,3}", "{2,}", "+?", "{0}"])
patterns = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner | st.just(""))
        | st.builds("(?:{}){}".format, inner, quantifiers)
    ),
    max_leaves=4,
)
patterns |= patterns.map("^{}$".format)

BOUNDS = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], numbers)
LENGTHS = {"minLength": counts, "maxLength": st.integers(0, 8) | st.sampled_from([200, 1030])}
formats = st.sampled_from([*FORMATS, "hostname", "uri-template", "regex"])
strings = typed("string", **LENGTHS) | typed("string", pattern=patterns, **LENGTHS)
leaves = st.one_of(
    strings,
    merged(typed("string", **LENGTHS), one_of_these(format=formats, pattern=patterns)),
    typed("integer", multipleOf=st.sampled_from([1, 2, 7, 2000]), **BOUNDS),
    merged(typed("number"), one_of_these(**BOUNDS), one_of_these(**BOUNDS)),
    one_of_these(const=values, enum=st.lists(values, min_size=1, max_size=4), type=types),
    st.sampled_from([{}, {"$ref": "#/$defs/shared"}]),
)


def containers(inner):
    several, rest = st.lists(inner, min_size=1, max_size=3), inner | st.booleans()
    named = {
        "properties": st.dictionaries(names, inner, max_size=3),
        "required": st.lists(names, unique=True, max_size=2),
    }
    arrays = {"prefixItems": several, "items": rest, "unevaluatedItems": rest, "minItems": counts, "maxItems": counts}
    objects = {
        "unevaluatedProperties": rest,
        "patternProperties": st.dictionaries(patterns, inner, max_size=2),
        "propertyNames": strings | inner,
        "minProperties": counts,
        "maxProperties": counts,
    }
    applicators = {"anyOf": several, "oneOf": several, "allOf": several}
    tagged = st.builds(
        lambda tag, s: {"type": "object", "properties": {"t": {"const": tag}, "a": s}, "required": ["t"]},
        scalars,
        inner,
    )
    anything = {"type": types | st.lists(types, min_size=1, max_size=3, unique=True), "not": inner, "contains": inner}
    anything |= {"uniqueItems": st.booleans(), "enum": st.lists(values, min_size=1, max_size=3), "pattern": patterns}
    return st.one_of(
        typed("array", **arrays),
        typed("object", additionalProperties=rest, **named),
        merged(typed("object", additionalProperties=rest, **named), one_of_these(**objects), one_of_these(**objects)),
        one_of_these(**applicators),
        one_of_these(oneOf=st.lists(tagged, min_size=2, max_size=3)),
        merged(inner, one_of_these(**anything, **named, **arrays, **objects, **applicators, **BOUNDS, **LENGTHS)),
    )


shared = leaves.filter(lambda schema: "$ref" not in schema)
schemas = merged(
    st.recursive(leaves, containers, max_leaves=6),
    st.fixed_dictionaries({"$defs": st.fixed_dictionaries({"shared": shared})}),
)
OPTIONS = [{}, {"any_whitespace": False}, {"strict_mode": False, "max_whitespace_cnt": 1}, {"any_order": True}]
OPTIONS += [
    {"any_whitespace": False, "indent": 1},
    {"any_whitespace": False, "separators": (",", ":"), "strict_mode": False},
]


def check_outputs(schema, matcher, unenforced, seed, walks):
    """Return how many walks finished."""
    choices = random.Random(seed)
    outputs = [output for _ in range(walks) if (output := walk(matcher, choices)) is not None]
    for output in outputs:
        assert unreported_errors(schema, json.loads(output.decode()), unenforced) == [], output
    return len(outputs)


@settings(max_examples=300)
@given(schemas, st.sampled_from(OPTIONS), st.integers(0, 2**16))
def test_outputs_of_random_schemas(schema, options, seed):
    try:
        matcher, unenforced = compiled(schema, CACHE, **options)
    except ValueError:  # such as a minimum above the maximum
        assume(False)
    assume(check_outputs(schema, matcher, unenforced, seed, walks=8))


@pytest.mark.parametrize("name", FORMATS)
def test_outputs_of_each_format(name):
    schema = {"type": "string", "format": name}
    matcher, unenforced = compiled(schema, CACHE)
    assert unenforced == ()
    assert check_outputs(schema, matcher, unenforced, seed=0, walks=30) > 15

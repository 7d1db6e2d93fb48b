"""Which keywords of a JSON schema are enforced, and the warning about the others."""

import datetime
import enum
import itertools
import json
import pathlib
import pickle
import random
import re
import uuid
import warnings
from typing import Annotated, Any, Literal

import pydantic
import pytest

from serving_kernels.grammar import GrammarCache, UnenforcedKeywordWarning
from tests.serving_kernels.grammar.walking import INFO, accepts, compiled, walk

INTEGER, NULL = {"type": "integer"}, {"type": "null"}
UNIQUE = {"type": "array", "items": INTEGER, "uniqueItems": True}


def string(**keywords):
    return {"type": "string", **keywords}


def record(**keywords):
    return {"type": "object", **keywords}


def tagged(tag):
    return record(properties={"tag": {"const": tag}}, required=["tag"])


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=0, le=9, title="Lives left")


class Dog(pydantic.BaseModel, extra="allow"):
    kind: Literal["dog", "puppy"]


class Owner(pydantic.BaseModel, extra="forbid"):
    """Someone with pets."""

    name: str = pydantic.Field(min_length=1, max_length=40, description="As on the passport", examples=["Zoë"])
    handle: str = pydantic.Field(pattern=r"^@\w+$", max_length=16)
    key: uuid.UUID
    born: datetime.date | None = None
    colour: Colour = Colour.RED
    height: float = pydantic.Field(1.7, gt=0, lt=2.5)
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field([], max_length=5)
    home: tuple[float, float] = (0, 0)
    votes: dict[Colour, int] = {}
    notes: dict[str, Any] = {}
    friend: "Owner | None" = None


@pytest.mark.parametrize("strict_mode", [True, False])
def test_a_pydantic_model_is_fully_enforced(strict_mode):
    matcher, unenforced = compiled(Owner.model_json_schema(), strict_mode=strict_mode)
    assert unenforced == ()
    friend = Owner(name="Zoë", handle="@z", key=uuid.UUID(int=1), votes={"red": 1}, notes={"a": [None]})
    owner = friend.model_copy(
        update={"name": 'A "B"\n', "friend": friend, "pets": [Cat(kind="cat"), Dog(kind="dog", x=1)]}
    )
    assert accepts(matcher, owner.model_dump_json())
    assert not accepts(matcher, owner.model_dump_json().replace('"lives":9', '"lives":10'))


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Annotated[Leaf | Branch, pydantic.Field(discriminator='kind')]"
    spare: Leaf | None = None


def test_a_discriminator_with_a_default_is_required_only_in_its_union():
    matcher, unenforced = compiled(Branch.model_json_schema())
    assert unenforced == ()
    assert accepts(matcher, '{"child": {"kind": "branch", "child": {"kind": "leaf"}}, "spare": {}}')
    assert not accepts(matcher, '{"child": {}}')
    assert not accepts(matcher, '{"child": {"child": {"kind": "leaf"}}}')


@pytest.mark.parametrize("kind", [pathlib.Path, pydantic.SecretStr, bytes, pydantic.UUID1, pydantic.UUID4])
def test_the_formats_of_pydantic_types_are_enforced(kind):
    adapter = pydantic.TypeAdapter(kind)
    matcher, unenforced = compiled(adapter.json_schema())
    assert unenforced == ()
    assert adapter.validate_json(walk(matcher, random.Random(0))) is not None


@pytest.mark.parametrize(
    ("members", "good", "bad"),
    [
        ("[a-c ]", ["a", " "], ["d", "é"]),
        ("[^<>]", ["a", "é", "😀", '"', "\n"], ["<"]),
        (".", ["a", "\u2027", "\\"], ["\u2028", "\n"]),
        ("[^é😀]", ["è", "😁"], ["é", "😀"]),
    ],
)
def test_a_long_repetition_keeps_to_its_class_and_its_count(members, good, bad):
    matcher, unenforced = compiled(string(pattern=f"^{members}+$", minLength=2, maxLength=200))
    assert unenforced == ()
    for character, length in itertools.product(good + bad, (1, 2, 129, 200, 201)):
        text = json.dumps(character * length, ensure_ascii=False)
        assert accepts(matcher, text) == (character in good and 2 <= length <= 200)
    assert not any(accepts(matcher, b'"aa%b"' % text) for text in (b"\t", b"\xe0\x80\x80", b"\xed\xa0\x80"))
    for seed in range(10):
        output = walk(matcher, random.Random(seed), max_steps=1500)
        assert re.fullmatch(members + "{2,200}", json.loads(output.decode()))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (string(pattern=r"^[\w-.]+\d-?$"), ['"a-b.1"', '"a1-"'], ['"a/1"', '"a1--"']),
        (string(format="password", pattern="^a$", **{"x-order": 1}), ['"a"'], ['"b"']),
        (INTEGER | {"format": "int32"}, ["-2147483648", "2147483647"], ["2147483648"]),
        (INTEGER | {"format": "uint64", "minimum": 1}, ["1", str(2**63 - 1)], ["0", str(2**64)]),
        (INTEGER | {"minimum": -(10**30), "maximum": 2**64 - 1}, ["-5", "5"], [str(2**64)]),
        ({"type": "number", "format": "double"}, ["1.5"], ["null"]),
        (string(maxLength=12), [r'"a\nb\""', r'"\u00e9\\"'], ['"a\tb"', '"\x01"', r'"\q"', json.dumps("\n" * 13)]),
        (string(minLength=2, maxLength=2), [r'"\ud83d\ude00é"', '"😀😀"'], [r'"\ud83d\ude00"', r'"\n"', '"abc"']),
        (string(minLength=2), [r'"\n\n"', r'"abc\"d"'], [r'"\n"', '"ab\t"']),
        (string(), ['"é😀"'], [b'"\xed\xa0\x80"', b'"\xe0\x80\x80"']),
        (string(pattern="^é.$"), [r'"é\""', '"éa"'], ['"é""', '"é\\"', '"é\t"', b'"\xc3\xa9\xe0\x80\x80"']),
        (string(pattern=r'^"\\\n$'), [r'"\"\\\n"'], ['""\\\n"']),
        (string(pattern=r"^\S\D$"), ['"éa"'], ['"\xa0a"', '"a\u0663"']),
        (string(pattern=r"^(?<word>\u{e9}+)$"), ['"éé"'], ['"e"']),
        (string(pattern="^id-[a-z]+$", minLength=5, maxLength=6), ['"id-ab"', '"id-abc"'], ['"id-a"', '"id-abcd"']),
        (string(format="date"), ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"2024-04-31"']),
        (string(format="ipv4"), ['"10.0.0.255"'], ['"010.0.0.1"']),
        (string(format="relative-json-pointer"), ['"10/a~0"', '"0#"'], ['"01"', '"1/~"']),
        (string(enum=["a", "long", 1], maxLength=2), ['"a"'], ['"long"', "1"]),
        ({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 3}, ["1", "2"], ["0", "3"]),
        ({"type": "integer", "multipleOf": 7}, ["-14"], ["15"]),
        ({"type": ["string", "null"], "maxLength": 1, "minimum": 3}, ['"a"', "null"], ['"ab"']),
        (record(required=["a"], additionalProperties=INTEGER), ['{"a": 1, "b": 2}'], ["{}", '{"a": null}']),
        (record(properties={"éa": string(maxLength=1)}), ['{"éa": "x"}'], ['{"\u0e9a": "x"}']),
        (
            record(properties={"a": NULL, 'é"': NULL}, additionalProperties=INTEGER),
            ['{"a": null, "ab": 1, "é": 2}'],
            [r'{"\u0061": 1}', r'{"é\"": 1}', '{"é"": 1}'],
        ),
        (record(patternProperties={"^é.$": NULL}), [r'{"é\"": null}'], ['{"é"": null}', '{"éa": 1}']),
        (record(propertyNames={"maxLength": 1}), [r'{"\t": 1}'], ['{"\t": 1}', '{"ab": 1}']),
        (record(propertyNames={"maxLength": 1}, additionalProperties=False), ["{}"], ['{"a": 1}']),
        (record(oneOf=[tagged(1), tagged(True)]), ['{"tag": true}'], ['{"tag": 2}']),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": NULL, "unused": UNIQUE}}, ["null"], ["1"]),
        (record(properties={"not": {"const": {"if": 1}}}, default={"not": 1}), ['{"not": {"if":1}}'], ['{"not": 1}']),
    ],
)
def test_what_is_enforced(schema, good, bad):
    matcher, unenforced = compiled(schema)
    assert unenforced == ()
    assert [text for text in good + bad if accepts(matcher, text)] == good


@pytest.mark.parametrize("pattern", ["(ba+)?", "b|b{1,3}", "((ab){2,}|)", "(a{0,200}b)*", "(a*b?)*a", "(a|ab+){2}"])
def test_a_pattern_allows_exactly_its_matches(pattern):
    matcher, _ = compiled(string(pattern=pattern))
    texts = ["".join(letters) for length in range(6) for letters in itertools.product("ab", repeat=length)]
    assert [t for t in texts if accepts(matcher, json.dumps(t))] == [t for t in texts if re.fullmatch(pattern, t)]


@pytest.mark.parametrize("limit", [1024, 1025, 3000, 70_000])
def test_a_long_string_keeps_to_its_limit(limit):
    matcher, _ = compiled(string(maxLength=limit))
    assert accepts(matcher, json.dumps("a" * limit))
    assert accepts(matcher, json.dumps("a line\n" * 140))
    assert not accepts(matcher, json.dumps("a" * (limit + 1)))
    assert not accepts(matcher, json.dumps("a\n" + "a" * (limit - 1)))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (INTEGER | {"not": {"const": 1}}, "not #"),
        (INTEGER | {"if": {"minimum": 1}, "then": {"const": 2}}, "if #, then #"),
        (
            record(properties={"a/b": UNIQUE | {"contains": NULL}}),
            "uniqueItems #/properties/a~1b, contains #/properties/a~1b",
        ),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": UNIQUE}}, "uniqueItems #/$defs/a"),
        (record(dependentRequired={"a": ["b"]}), "dependentRequired #"),
        ({"allOf": [INTEGER, {"minimum": 1}]}, "allOf #"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf #"),
        ({"oneOf": [tagged(1), tagged(1.0)]}, "oneOf #"),
        ({"$ref": "#a", "$defs": {"a": {"$anchor": "a"}}}, "$ref #"),
        (
            {"items": {"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": NULL}}, "$defs": {"a": INTEGER}},
            "$ref #/items",
        ),
        ({"anyOf": [INTEGER, NULL], "minimum": 1, "maxLength": 1}, "minimum #"),
        (record(properties={"a": NULL}, anyOf=[{"required": ["a"]}]), "anyOf #"),
        ({"$ref": "#/$defs/a", "maximum": 1, "$defs": {"a": INTEGER}}, "maximum #"),
        ({"enum": ["a", "b"], "pattern": "a"}, "pattern #"),
        (string(enum=[1]), "type #"),
        ({"const": 2**70 + 1}, "const #"),
        ({"minimum": 1}, "minimum #"),
        ({"type": "number", "multipleOf": 2, "exclusiveMinimum": 1e17}, "exclusiveMinimum #, multipleOf #"),
        (INTEGER | {"multipleOf": 2, "minimum": 0}, "multipleOf #"),
        (INTEGER | {"multipleOf": 1.5}, "multipleOf #"),
        (INTEGER | {"multipleOf": 2, "format": "int32"}, "format #"),
        (string(maxlength=3), "maxlength #"),
        (string(format="colour"), "format #"),
        (string(format="uri", maxLength=9, pattern="a"), "pattern #, maxLength #"),
        *[(string(pattern=p), "pattern #") for p in ["(?!a).", r"a\bb", "a^b", "(a$)+", r"(a)\1", "(?i)[^a]"]],
        (string(pattern=r"^[\p{L} ]+$"), "pattern #"),
        ({"oneOf": [tagged(1), tagged(1)], "discriminator": {"propertyName": "tag"}}, "oneOf #"),
        (record(required=["a"], additionalProperties=False), "required #"),
        (record(additionalProperties=True, minProperties=2), "minProperties #"),
        (record(patternProperties={"a": NULL, "a+": INTEGER}), "patternProperties #"),
        (record(properties={"ab": NULL}, propertyNames={"maxLength": 1}), "propertyNames #"),
        (record(propertyNames={"const": 1}), "propertyNames #"),
    ],
)
def test_what_is_reported(schema, expected):
    assert ", ".join(f"{each.keyword} {each.place}" for each in compiled(schema)[1]) == expected


def test_any_order_does_not_enforce_required():
    matcher, unenforced = compiled(record(properties={"a": NULL, "b": NULL}, required=["a"]), any_order=True)
    assert accepts(matcher, '{"b": null}')
    assert [each.keyword for each in unenforced] == ["required"]


def test_every_call_warns_once_at_the_callers_line():
    cache = GrammarCache(INFO)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")  # which shows an ordinary warning only once for each line
        for _ in range(2):
            cache.matcher(json_schema={"items": UNIQUE, "not": NULL})
    assert cache.stats().hits == 1
    assert [(each.category, each.filename) for each in caught] == [(UnenforcedKeywordWarning, __file__)] * 2
    assert str(caught[1].message).splitlines()[1:] == [
        "  uniqueItems at #/items: it is not supported",
        "  not at #: it is not supported",
    ]
    assert pickle.loads(pickle.dumps(caught[0].message)).keywords == caught[0].message.keywords


@pytest.mark.filterwarnings("error")
def test_the_warning_can_be_an_error_or_be_ignored():
    cache = GrammarCache(INFO)
    for _ in range(2):
        with pytest.raises(ValueError, match="uniqueItems at #: "):
            cache.matcher(json_schema=UNIQUE, on_unenforced="error")
        assert accepts(cache.matcher(json_schema=UNIQUE, on_unenforced="ignore"), "[1, 1]")
    assert accepts(cache.matcher(json_schema=INTEGER, on_unenforced="error"), "1")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"items": string(maxLength="3")}, "maxLength at #/items must be an integer"),
        ({"items": {"properties": {"a": False}}}, "the schema at #/items/properties/a is false"),
        (record(required=[1]), "required at # must be an array of strings"),
        (string(pattern="a("), "Regex parsing error"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-9}, "no number that has six decimals or fewer"),
        (record(properties={"a" * 9000: NULL}), "a path longer than the limit"),
    ],
)
def test_a_bad_schema_is_explained(schema, message):
    with pytest.raises(ValueError, match=message):
        compiled(schema)

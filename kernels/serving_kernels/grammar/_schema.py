"""Rewrite a JSON schema to one that xgrammar compiles correctly, and list the keywords that had to be left out.

xgrammar skips what it does not support, and what it supports depends on the keywords nearby. So it is given only
combinations that it is known to enforce. Every value that the new schema's grammar allows satisfies the original
schema, apart from the listed keywords.
"""

import json
import re
from typing import Any, NamedTuple

from . import _limits, _schema_scalars
from ._complexity import RULE, Complexity
from ._keywords import BOUNDS, Keywords
from ._schema_facts import ALL_TYPES, NUMBERS, Document, Facts, Place, declared_types, type_of
from ._strings import StringRules
from ._unenforced import Unenforced

Schema = dict[str, Any]

_APPLICATORS = ("$ref", "anyOf", "oneOf", "allOf")
_IMPLIED_TYPES = {
    "object": ("properties", "additionalProperties", "unevaluatedProperties"),
    "array": ("items", "prefixItems", "unevaluatedItems"),
}
_LISTED_VALUE_TESTS = {
    **{name: (NUMBERS, test) for name, test in BOUNDS.items()},
    "minLength": ({"string"}, lambda value, bound: len(value) >= bound),
    "maxLength": ({"string"}, lambda value, bound: len(value) <= bound),
}
_ABSENT = object()


class Rewritten(NamedTuple):
    text: str
    strings: StringRules | None  # what the placeholders in `text` stand for; None if the schema only lists values
    literals: list[str]  # the property names, and the strings in `enum` and `const`
    unenforced: tuple[Unenforced, ...]


def rewrite(text: str, complexity: Complexity, *, strict_mode: bool, any_order: bool) -> Rewritten:
    return _Rewriter(json.loads(text), complexity, strict_mode, any_order).run()


class _Rewriter:
    def __init__(self, root: Any, complexity: Complexity, strict_mode: bool, any_order: bool) -> None:
        self._root, self._document, self._complexity = root, Document(root, complexity), complexity
        self._strict_mode, self._any_order = strict_mode, any_order
        self._strings = StringRules(complexity)
        self._scalars = _schema_scalars.Strings(self._strings, complexity)
        self._literals: list[str] = []
        self._unenforced: dict[tuple[str, str], Unenforced] = {}
        # From a target's place in the original, and the tag that it must have, to its place in the result.
        self._refs: dict[tuple[str, str | None], str] = {("#", None): "#"}
        self._targets: list[tuple[str, Any, Place]] = []

    def run(self) -> Rewritten:
        result, definitions = self._subschema(self._root, Place()), {}
        for name, target, place in self._targets:  # which grows as further references are found
            definitions[name] = self._subschema(target, place)
        text = json.dumps(result | {"$defs": definitions} if definitions else result)
        strings = None if isinstance(self._root, dict) and self._root.keys() & {"const", "enum"} else self._strings
        return Rewritten(text, strings, self._literals, tuple(self._unenforced.values()))

    def _subschema(self, schema: Any, place: Place) -> Schema:
        self._complexity.add(RULE, "subschemas")
        if schema is True:
            return {}
        if not isinstance(schema, dict):
            problem = "is false, which no value satisfies" if schema is False else "must be an object or a boolean"
            raise ValueError(f"json_schema does not compile: the schema at {place.pointer} {problem}")
        keywords = Keywords(schema, place.entering(schema), self._unenforced)
        if "const" in keywords or "enum" in keywords:
            return self._listed(keywords)
        for keyword in filter(keywords.__contains__, _APPLICATORS):
            if (result := self._applicator(keywords, keyword)) is not None:
                return result
        return self._typed(keywords)

    def _listed(self, keywords: Keywords) -> Schema:
        """xgrammar ignores the keywords beside `const` and `enum`, so drop the values that they rule out."""
        keyword = "const" if "const" in keywords else "enum"
        listed = [keywords.take("const")] if keyword == "const" else keywords.take("enum", list)
        self._complexity.add(len(json.dumps(listed, ensure_ascii=False)), "enum and const values")
        values = listed
        for name in ("type", "enum", *_LISTED_VALUE_TESTS):
            if name != keyword and name in keywords:
                if not (kept := _satisfying(values, name, keywords)):
                    keywords.report(name, f"it rules out every value of {keyword}")
                values = kept or values
        for value, _ in _limits.walk(values, depth=0):
            if isinstance(value, str):
                self._literals.append(value)
            elif isinstance(value, int) and not -(2**63) <= value < 2**63:
                keywords.report(keyword, "an integer beyond 64 bits is rounded")
        keywords.report_the_rest(frozenset(map(type_of, values)), f"it is ignored beside {keyword}")
        return {keyword: values[0] if keyword == "const" else values}

    def _applicator(self, keywords: Keywords, keyword: str) -> Schema | None:
        """Enforce a `$ref`, `anyOf`, `oneOf` or `allOf` in place of the keywords beside it, or return None."""
        if keyword == "$ref":
            if (target := self._document.resolve(keywords.take("$ref"), keywords.place)) is None:
                keywords.report("$ref", "only a JSON pointer from the root, such as #/$defs/name, is followed")
                return None
            branches = [target]
        else:
            listed = keywords.take(keyword, list)
            self._complexity.add(RULE * len(listed), "subschemas")
            branches = [(branch, keywords.place.child(keyword, i)) for i, branch in enumerate(listed)]
            if not branches:
                raise keywords.error(keyword, "is empty")
            if keyword == "allOf" and len(branches) > 1:
                keywords.report(keyword, "it is supported only with a single schema")
                return None
        facts = [self._document.facts(*branch) for branch in branches]
        types = frozenset().union(*(branch.types for branch in facts)) or ALL_TYPES
        if types <= declared_types(keywords.schema):
            keywords.take("type")
        elif types == ALL_TYPES:  # the branches only refine the schema around them, so that one is worth more
            keywords.report(keyword, "it is ignored beside type, unless each of its schemas has a type")
            return None
        tagged = None
        if keyword == "oneOf" and not self._document.are_disjoint(facts):
            tagged = self._tagged(keywords, branches)
            if tagged is None:
                keywords.report(keyword, "a value may match more than one of its schemas")
        keywords.report_the_rest(types, f"it is ignored beside {keyword}")
        if keyword == "$ref":
            return {"$ref": self._reference(*branches[0])}
        options = tagged or [self._subschema(*branch) for branch in branches]
        return options[0] if keyword == "allOf" else {"anyOf": options}

    def _tagged(self, keywords: Keywords, branches: list[tuple[Any, Place]]) -> list[Schema] | None:
        """Keep a `oneOf`'s schemas apart by requiring its discriminator, which is optional if it has a default."""
        discriminator = keywords.schema.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not isinstance(tag, str) or self._any_order:
            return None
        targets, facts = [], []
        for schema, place in branches:
            if isinstance(schema, dict) and list(schema) == ["$ref"]:
                schema, place = self._document.resolve(schema["$ref"], place) or (schema, place)
            if not (isinstance(schema, dict) and schema.keys().isdisjoint({*_APPLICATORS, "const", "enum", "$id"})):
                return None
            properties, required = schema.get("properties"), schema.get("required", [])
            is_record = schema.get("type") == "object" and isinstance(properties, dict) and isinstance(required, list)
            if not is_record or tag not in schema["properties"]:
                return None
            targets.append((schema | {"required": required if tag in required else [*required, tag]}, place))
            tag_schema = (tag, schema["properties"][tag], place.child("properties", tag))
            facts.append(Facts(frozenset({"object"}), required=(tag_schema,)))
        if not self._document.are_disjoint(facts):
            return None
        return [{"$ref": self._reference(*target, tag)} for target in targets]

    def _reference(self, target: Any, place: Place, tag: str | None = None) -> str:
        if (key := (place.pointer, tag)) not in self._refs:
            name = re.sub(r"\W", "", place.pointer.rpartition("/")[2], flags=re.ASCII) + f"_{len(self._refs)}"
            self._refs[key] = f"#/$defs/{name}"
            self._targets.append((name, target, place))
        return self._refs[key]

    def _typed(self, keywords: Keywords) -> Schema:
        names = keywords.take("type", default=[])
        names = names if isinstance(names, list) else [names]
        if not all(isinstance(name, str) for name in names):
            raise keywords.error("type", "must be a string or an array of strings")
        if not names:
            names = [name for name, signs in _IMPLIED_TYPES.items() if any(sign in keywords for sign in signs)][:1]
        options = [{"type": name} | self._constraints(name, keywords) for name in dict.fromkeys(names)]
        reason = "it is not supported for this type" if names else "it is ignored without a type"
        keywords.report_the_rest(declared_types({"type": names}), reason)
        return {"anyOf": options} if len(options) > 1 else options[0] if options else {}

    def _constraints(self, name: str, keywords: Keywords) -> Schema:
        if name == "object":
            return self._object(keywords)
        if name == "array":
            return self._array(keywords)
        if name == "string":
            return self._scalars.string(keywords)
        if name == "integer":
            return _schema_scalars.integer(keywords, self._complexity)
        if name == "number":
            return _schema_scalars.number(keywords, self._complexity)
        return {}  # xgrammar rejects an unknown type

    def _rest(self, keywords: Keywords, keyword: str, unevaluated: str) -> tuple[Any, Place]:
        """The schema for the items or properties that have none of their own. `keyword` leaves none unevaluated."""
        keywords.take(unevaluated)
        chosen = keyword if keyword in keywords else unevaluated
        return keywords.take(chosen, default=_ABSENT), keywords.place.child(chosen)

    def _array(self, keywords: Keywords) -> Schema:
        result = _counts(keywords, "minItems", "maxItems")
        if prefix := keywords.take("prefixItems", list):
            places = (keywords.place.child("prefixItems", i) for i in range(len(prefix)))
            result["prefixItems"] = list(map(self._subschema, prefix, places))
        rest, place = self._rest(keywords, "items", "unevaluatedItems")
        if rest is not _ABSENT:
            result["items"] = rest is not False and self._subschema(rest, place)
        if keywords.schema.get("uniqueItems") is False or result.get("maxItems", 2) <= 1:
            keywords.take("uniqueItems")
        return result

    def _object(self, keywords: Keywords) -> Schema:
        result = _counts(keywords, "minProperties", "maxProperties")
        rest, rest_place = self._rest(keywords, "additionalProperties", "unevaluatedProperties")
        if rest is not _ABSENT:
            result["additionalProperties"] = rest is not False and self._subschema(rest, rest_place)
        declared, required = keywords.take("properties", dict, {}), keywords.take("required", list, [])
        if not all(isinstance(name, str) for name in required):
            raise keywords.error("required", "must be an array of strings")
        self._count_properties(declared, required, result)
        properties = {
            name: self._subschema(s, keywords.place.child("properties", name)) for name, s in declared.items()
        }
        for name in required:  # xgrammar ignores a required name that is not among the properties
            if name not in properties and rest is False:
                keywords.report("required", f"{name!r} is not in properties, and no others are allowed")
            elif name not in properties:
                properties[name] = {} if rest is _ABSENT else self._rest_again(result, rest, rest_place)
        self._literals += properties
        if properties or "properties" in keywords:
            result |= {"properties": properties, "required": [name for name in required if name in properties]}

        is_open = not self._strict_mode if rest is _ABSENT else rest is not False
        result |= self._other_keys(keywords, list(properties), is_open)
        has_other_keys = is_open or "patternProperties" in result or ("propertyNames" in result and not properties)
        needed = len(set(result.get("required", ())))
        if self._any_order and properties and (len(properties) > 1 or has_other_keys):
            if needed:
                keywords.report("required", "with any_order, properties are only counted, and can repeat")
            needed, has_other_keys = 0, True
        if (has_other_keys or self._any_order) and result.get("minProperties", 0) > needed + 1:
            keywords.report("minProperties", "a key that is repeated is counted twice")
        return result

    def _rest_again(self, result: Schema, rest: Any, place: Place) -> Schema:
        """Refer to the schema of additional properties. Copies of it could multiply at each level of nesting."""
        return {"$ref": self._reference(rest, place)} if result["additionalProperties"] else {}

    def _count_properties(self, declared: Schema, required: list[str], counts: Schema) -> None:
        self._complexity.add(sum(map(len, {*declared, *required})), "property names")
        if not self._any_order:
            # Any later optional property can follow each one, and xgrammar has a copy of that for each count so far.
            optional = len(declared.keys() - required)
            copies = min(max(counts.get("minProperties", 1), counts.get("maxProperties", 1), 1), optional)
            self._complexity.add(copies * optional * (optional - 1) // 2, "optional properties")

    def _other_keys(self, keywords: Keywords, names: list[str], is_open: bool) -> Schema:
        """Constrain the keys that are not among `names`."""
        if keywords.schema.get("propertyNames") in (True, {}, {"type": "string"}) and (names or is_open):
            keywords.take("propertyNames")
            key_schema = None
        else:
            key_schema = keywords.take("propertyNames")
        if patterns := keywords.take("patternProperties", dict):
            if names or len(set(map(json.dumps, patterns.values()))) > 1:
                keywords.report("patternProperties", "a key may also be in properties or match another pattern")
            if names:
                keywords.report("properties", "beside patternProperties, a key may be repeated with another value")
            if key_schema is not None:
                keywords.report("propertyNames", "it is ignored beside patternProperties")
            return {"patternProperties": self._pattern_properties(keywords, patterns)}
        if key_schema is not None and names:
            keywords.report("propertyNames", "it is not applied to the names in properties and required")
        may_add = is_open or not (names or "additionalProperties" in keywords or "unevaluatedProperties" in keywords)
        if key_schema is not None and may_add and (key := self._key(keywords, key_schema)):
            if names:
                keywords.report("properties", "beside propertyNames, a key may be repeated with another value")
            return {"propertyNames": key}
        # xgrammar would allow "\u0061" as an additional key beside "a", and a parser keeps only the last value.
        return {"propertyNames": self._strings.other_than(names)} if names and is_open else {}

    def _pattern_properties(self, keywords: Keywords, patterns: Schema) -> Schema:
        result = {}
        for text, schema in patterns.items():
            key = self._scalars.key(keywords, text)
            result[key] = self._subschema(schema, keywords.place.child("patternProperties", text))
        return result

    def _key(self, keywords: Keywords, schema: Any) -> Schema | None:
        """xgrammar writes any value of `propertyNames` as a key, so its grammar must allow only strings."""
        place = keywords.place.child("propertyNames")
        if isinstance(schema, dict) and list(schema) == ["$ref"]:
            schema, place = self._document.resolve(schema["$ref"], place) or (schema, place)
        schema = {} if schema is True else schema
        types = self._document.facts(schema, place).types
        if isinstance(schema, dict) and schema.keys().isdisjoint(_APPLICATORS) and "string" in types:
            return self._subschema(schema | {"type": "string"}, place)
        keywords.report("propertyNames", "it is supported only as one schema for strings")
        return None


def _satisfying(values: list[Any], name: str, keywords: Keywords) -> list[Any]:
    if name == "type":
        keywords.take(name)
        types = declared_types(keywords.schema)
        return [value for value in values if type_of(value) in types]
    if name == "enum":
        allowed = {json.dumps(value, sort_keys=True) for value in keywords.take(name, list)}  # 1 is not true
        return [value for value in values if json.dumps(value, sort_keys=True) in allowed]
    tested, test = _LISTED_VALUE_TESTS[name]
    return [value for value in values if type_of(value) not in tested or test(value, keywords.take(name, float))]


def _counts(keywords: Keywords, *names: str) -> Schema:
    return {name: keywords.take(name, int) for name in names if name in keywords}

"""The JSON Schema keywords that we know, and the bookkeeping of which ones in a subschema have been enforced."""

import operator
from typing import Any

from ._schema_facts import ALL_TYPES, NUMBERS, Place
from ._unenforced import Unenforced

BOUNDS: dict[str, Any] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}

# These never make a value invalid. Nor do extensions, whose names start with "x-".
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$vocabulary", "$comment", "$defs", "definitions"),
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator"),
}
_BY_TYPE = {
    NUMBERS: (*BOUNDS, "multipleOf"),
    frozenset({"string"}): ("minLength", "maxLength", "pattern"),
    frozenset({"array"}): (
        *("prefixItems", "items", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    ),
    frozenset({"object"}): (
        *("properties", "required", "additionalProperties", "unevaluatedProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    ),
}
_TYPES_CONSTRAINED = {keyword: types for types, keywords in _BY_TYPE.items() for keyword in keywords}
_NEVER_ENFORCED = {
    *("not", "if", "then", "else", "$dynamicRef", "uniqueItems", "contains", "minContains", "maxContains"),
    *("dependentRequired", "dependentSchemas"),
}
_KNOWN = {*_TYPES_CONSTRAINED, "type", "format", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"}
_NAMES = {dict: "an object", list: "an array", str: "a string", int: "an integer", float: "a number"}


class Keywords:
    """One subschema. A keyword counts as not enforced until something takes it, so an unknown one is reported."""

    def __init__(self, schema: dict[str, Any], place: Place, unenforced: dict[tuple[str, str], Unenforced]) -> None:
        self.schema, self.place, self._unenforced = schema, place, unenforced
        self._taken: set[str] = set()

    def __contains__(self, keyword: str) -> bool:
        return keyword in self.schema

    def take(self, keyword: str, needed: type | None = None, default: Any = None) -> Any:
        """Return a keyword's value. The caller must enforce it, or else `report` it."""
        self._taken.add(keyword)
        if keyword not in self.schema:
            return default
        value = self.schema[keyword]
        if needed is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if needed and type(value) is not needed and not (needed is float and type(value) is int):
            raise self.error(keyword, f"must be {_NAMES[needed]}")
        return value

    def error(self, keyword: str, problem: str) -> ValueError:
        return ValueError(f"json_schema does not compile: {keyword} at {self.place.pointer} {problem}")

    def report(self, keyword: str, reason: str) -> None:
        self._taken.add(keyword)
        if keyword in self.schema:
            pointer = self.place.pointer
            self._unenforced.setdefault((keyword, pointer), Unenforced(keyword, pointer, reason))

    def report_the_rest(self, types: frozenset[str], reason: str) -> None:
        """Report each keyword that was not taken, unless it says nothing about values of these `types`."""
        for keyword in self.schema:
            if keyword in self._taken or keyword in _ANNOTATIONS or keyword.startswith("x-"):
                continue
            if types.isdisjoint(_TYPES_CONSTRAINED.get(keyword, ALL_TYPES)):
                continue
            if keyword in _NEVER_ENFORCED:
                self.report(keyword, "it is not supported")
            else:
                self.report(keyword, reason if keyword in _KNOWN else "it is not a known keyword")

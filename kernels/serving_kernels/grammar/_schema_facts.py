"""What can be proved about the values that a JSON schema allows: their types, and that two schemas share none."""

import collections
import urllib.parse
from collections.abc import Collection
from typing import Any, NamedTuple

from ._complexity import RULE, Complexity

# JSON Schema's "number" is split in two, so that no two types overlap.
ALL_TYPES = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
NUMBERS = frozenset({"integer", "fraction"})
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_MAX_HOPS = 32
_MAX_POINTER = 8192  # or one huge name would be copied into the place of everything below it


class Place(NamedTuple):
    """Where a subschema is. A `$ref` is relative to the nearest `$id` above it, so that is tracked too."""

    pointer: str = "#"
    under_id: bool = False

    def child(self, *keys: str | int) -> "Place":
        escaped = (str(key).replace("~", "~0").replace("/", "~1") for key in keys)
        if len(pointer := "/".join([self.pointer, *escaped])) > _MAX_POINTER:
            raise ValueError(f"json_schema has a path longer than the limit of {_MAX_POINTER}: {pointer[:80]}...")
        return Place(pointer, self.under_id)

    def entering(self, schema: Any) -> "Place":
        has_id = self.pointer != "#" and isinstance(schema, dict) and isinstance(schema.get("$id"), str)
        return Place(self.pointer, True) if has_id else self


class Facts(NamedTuple):
    """Bounds on a schema's values. They may be too wide, but never too narrow."""

    types: frozenset[str] = ALL_TYPES
    values: frozenset[tuple[str, Any]] | None = None  # (type, value), if it lists only scalars
    required: tuple[tuple[str, Any, Place], ...] = ()  # the properties that every object has, with their schemas


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _TYPE_OF[type(value)]


def declared_types(schema: dict[str, Any]) -> frozenset[str]:
    names = schema.get("type", [])
    names = [name for name in (names if isinstance(names, list) else [names]) if isinstance(name, str)]
    return frozenset(each for name in names for each in (NUMBERS if name == "number" else [name])) or ALL_TYPES


class Document:
    """A whole schema, in which `$ref`s are looked up."""

    def __init__(self, root: Any, complexity: Complexity) -> None:
        self._root, self._complexity = root, complexity
        self._facts: dict[str, Facts] = {}

    def resolve(self, ref: Any, place: Place) -> tuple[Any, Place] | None:
        """Return the target of a `$ref` at `place`, or None unless it is a JSON pointer from the root."""
        if not isinstance(ref, str):
            raise ValueError(f"json_schema does not compile: $ref at {place.pointer} must be a string")
        if place.under_id or not (ref == "#" or ref.startswith("#/")):
            return None
        target, found = self._root, Place()
        for part in urllib.parse.unquote(ref).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            found = found.entering(target).child(key)
            try:
                target = target[int(key)] if isinstance(target, list) and key.isdecimal() else target[key]
            except (LookupError, TypeError):
                raise ValueError(f"json_schema does not compile: Cannot find field {key!r} of $ref {ref!r}") from None
        return target, found

    def facts(self, schema: Any, place: Place, hops: int = 0) -> Facts:
        if hops > _MAX_HOPS:
            return Facts()
        if place.pointer not in self._facts:
            self._complexity.add(RULE, "subschemas")
            self._facts[place.pointer] = Facts()  # what a cycle of references finds
            if isinstance(schema, dict):
                self._facts[place.pointer] = self._derive(schema, place.entering(schema), hops + 1)
        return self._facts[place.pointer]

    def are_disjoint(self, branches: list[Facts]) -> bool:
        """Return whether no value can satisfy two branches, by their types, their listed values or a tag property."""
        for kind in ALL_TYPES:
            rivals = [branch for branch in branches if kind in branch.types]
            if len(rivals) > 1 and not (self._have_a_tag(rivals) if kind == "object" else _distinct(rivals, {kind})):
                return False
        return True

    def _have_a_tag(self, branches: list[Facts]) -> bool:
        tags = collections.defaultdict(list)
        for branch in branches:
            for name, schema, place in branch.required:
                tags[name].append(self.facts(schema, place))
        return any(len(tag) == len(branches) and _distinct(tag, ALL_TYPES) for tag in tags.values())

    def _derive(self, schema: dict[str, Any], place: Place, hops: int) -> Facts:
        parts = [Facts(declared_types(schema), None, _required(schema, place))]
        if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            types = frozenset(map(type_of, listed))
            scalars = None if types & {"array", "object"} else frozenset((type_of(value), value) for value in listed)
            parts.append(Facts(types, scalars))
        if "$ref" in schema and (target := self.resolve(schema["$ref"], place)):
            parts.append(self.facts(*target, hops))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(schema.get(keyword), list):
                branches = [self.facts(each, place.child(keyword, i), hops) for i, each in enumerate(schema[keyword])]
                parts += branches if keyword == "allOf" else [Facts(frozenset().union(*(b.types for b in branches)))]
        return Facts(
            ALL_TYPES.intersection(*(part.types for part in parts)),
            next((part.values for part in parts if part.values is not None), None),
            next((part.required for part in parts if part.required), ()),
        )


def _required(schema: dict[str, Any], place: Place) -> tuple[tuple[str, Any, Place], ...]:
    properties, required = schema.get("properties"), schema.get("required")
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return ()
    names = dict.fromkeys(name for name in required if isinstance(name, str) and name in properties)
    return tuple((name, properties[name], place.child("properties", name)) for name in names)


def _distinct(branches: list[Facts], types: Collection[str]) -> bool:
    """Whether every branch lists its values, and no value of these types is in two lists."""
    seen: set[Any] = set()
    for branch in branches:
        if branch.values is None:
            return False
        values = {value for value in branch.values if value[0] in types}
        if not seen.isdisjoint(values):
            return False
        seen |= values
    return True

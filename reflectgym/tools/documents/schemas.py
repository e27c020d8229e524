"""A tool's parameters as one self-contained JSON Schema, and its result as one line. No `$ref` is fetched."""

import re
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from reflectgym.errors import InputError
from reflectgym.tools.documents.dialects import TYPES, check_keyword, is_set, standard_keywords
from reflectgym.tools.documents.names import unused_name

MAX_SUBSCHEMAS = 100_000
# Past these, references stay references, so that definitions that share others can't multiply.
MAX_INLINED = 200
MAX_INLINED_DEPTH = 10

_HOLD_ONE = {
    *("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "contentSchema"),
}
_HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLD_BY_NAME = {"properties", "patternProperties", "dependentSchemas"}
_ANNOTATIONS = {"description", "title", "default", "examples"}


def object_schema(schema: Any, document: Any = None) -> dict[str, Any]:
    """`schema` as JSON Schema of type object. Its references point into `document`, or else into itself."""
    schema = schema or {}
    if not isinstance(schema, dict):
        raise InputError('The parameters must be JSON Schema: {"type": "object", "properties": {...}}.')
    converter = _Converter(schema if document is None else document)
    root = converter.convert(schema)
    unplaced = [key for key, value in schema.items() if _looks_like_parameter(key, value)]
    if unplaced and "properties" not in root:
        raise InputError(f'Put {unplaced[0]} and the other parameters under "properties".')
    if "object" not in root.get("type", "object"):
        raise InputError(f"The parameters have type {root['type']}. Make it object: a call names them.")
    if root == {"type": "object"}:
        root["additionalProperties"] = True  # it takes any arguments, where a missing schema takes none
    root = {"type": "object", "properties": {}} | root | {"type": "object"}
    definitions = converter.definitions()
    return root | {"$defs": definitions} if definitions else root


def is_read_only(schema: Any) -> bool:
    """The server sets such a field, so `required` binds it only in responses."""
    return is_set(schema, "readOnly")


def _looks_like_parameter(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in TYPES and key not in {"type", *_ANNOTATIONS}
    return isinstance(value, dict) and "type" in value and key not in {"$defs", "definitions", *_HOLD_ONE}


class _Converter:
    def __init__(self, document: Any) -> None:
        self.document = document
        self.kept: dict[str, str] = {}  # reference -> its name under $defs
        self.inlining: list[str] = []
        self.inlined = 0
        self.converted = 0

    def convert(self, schema: Any) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise InputError(f'{str(schema)[:60]!r} is not a schema. Write one such as {{"type": "string"}}.')
        self.converted += 1
        if self.converted > MAX_SUBSCHEMAS:
            raise InputError(f"The parameters have over {MAX_SUBSCHEMAS:,} parts. Split the tool.")
        node = {
            key: self._value(key, value) for key, value in standard_keywords(schema).items() if key != "$ref"
        }
        if "required" in node:
            properties = node.get("properties", {})
            node["required"] = [name for name in node["required"] if not is_read_only(properties.get(name))]
        if "$ref" not in schema:
            return node
        target = self._reference(schema["$ref"])
        if isinstance(target, dict) and (node.keys() & target.keys()) <= _ANNOTATIONS:
            return target | node
        return node | {"allOf": [target, *node.get("allOf", [])]}

    def definitions(self) -> dict[str, Any]:
        done: dict[str, Any] = {}
        while pending := [(reference, name) for reference, name in self.kept.items() if name not in done]:
            for reference, name in pending:
                done[name] = self.convert(target_of(reference, self.document))
        return done

    def _value(self, key: str, value: Any) -> Any:
        if key in _HOLD_ONE:
            return self.convert(value)
        if key in _HOLD_A_LIST and isinstance(value, list) and value:
            return [self.convert(item) for item in value]
        if key in _HOLD_BY_NAME and isinstance(value, dict):
            return {name: self.convert(item) for name, item in value.items()}
        if key == "required" and isinstance(value, list) and all(isinstance(name, str) for name in value):
            return list(dict.fromkeys(value))
        if not (key in ("enum", "examples") and isinstance(value, list)):
            check_keyword(key, value)
        return value

    def _reference(self, reference: str) -> Any:
        follow({"$ref": reference}, self.document)  # refuses a loop that no validator would get out of
        too_many = self.inlined >= MAX_INLINED or len(self.inlining) >= MAX_INLINED_DEPTH
        if reference not in self.kept and (reference in self.inlining or too_many):
            name = re.sub(r"[^\w.-]", "", reference.rpartition("/")[2], flags=re.ASCII) or "root"
            self.kept[reference] = unused_name(name, self.kept.values())
        if reference in self.kept:
            return {"$ref": f"#/$defs/{self.kept[reference]}"}
        self.inlined += 1
        self.inlining.append(reference)
        target = self.convert(target_of(reference, self.document))
        self.inlining.pop()
        return target


def target_of(reference: Any, document: Any) -> Any:
    """What a JSON pointer such as `#/$defs/Point` points at."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise InputError(
            f"$ref {reference} is not a path inside this document, and nothing is fetched. "
            "Bundle the document into one file."
        )
    try:
        return Registry().resolver_with_root(Resource.opaque(document)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):
        raise InputError(f"$ref {reference} points at nothing. Define it, or mend the path.") from None


def follow(node: Any, document: Any) -> Any:
    """What a chain of references ends in, with the fields beside each `$ref` laid over it."""
    seen = []
    while isinstance(node, dict) and "$ref" in node:
        reference = node["$ref"]
        if reference in seen:
            raise InputError(f"$ref {reference} leads only to itself. Give it a definition.")
        seen.append(reference)
        target = target_of(reference, document)
        beside = {key: value for key, value in node.items() if key != "$ref"}
        node = target | beside if isinstance(target, dict) else target
    return node


def outline(schema: Any, document: Any = None, depth: int = 3) -> str:
    """A result's schema as text such as `[{id: integer, name: string}]`."""
    if not isinstance(schema, dict):
        return ""
    document = schema if document is None else document
    if str(schema.get("$ref", "#/")).startswith("#/"):
        schema = follow(schema, document)
    if not isinstance(schema, dict):
        return ""
    if depth and schema.get("properties"):
        fields = schema["properties"].items()
        return (
            "{" + ", ".join(f"{name}: {outline(p, document, depth - 1) or 'any'}" for name, p in fields) + "}"
        )
    if depth and "items" in schema:
        return f"[{outline(schema['items'], document, depth - 1)}]"
    for key, joint in (("allOf", " and "), ("anyOf", " or "), ("oneOf", " or ")):
        if depth and key in schema:
            return joint.join(outline(part, document, depth - 1) for part in schema[key])
    kind = schema.get("type", schema.get("$ref", ""))
    return " or ".join(map(str, kind)) if isinstance(kind, list) else str(kind)

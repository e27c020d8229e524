"""One schema's own keywords, from the dialects that tool documents use to JSON Schema 2020-12."""

import json
import math
import re
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError

from reflectgym.errors import InputError

_SPELLINGS = {
    "string": "string str char text enum binary file",
    "integer": "integer int long short",
    "number": "number float double",
    "boolean": "boolean bool",
    "array": "array list tuple set arraylist",
    "object": "object dict hashmap",
    "null": "null none",
}
TYPES = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# These point at the document that the schema is being taken out of, or repeat `required`.
_DROPPED = {"$schema", "$id", "$anchor", "$defs", "definitions", "discriminator", "xml", "optional"}
_KEPT_WHEN_NULL = {"default", "const"}
_NUMBERS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "minContains", "maxContains"),
}
_FLAGS = {
    *("required", "nullable", "readOnly", "writeOnly", "deprecated", "uniqueItems", "additionalProperties"),
    *("exclusiveMinimum", "exclusiveMaximum", "unevaluatedProperties", "additionalItems"),
}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
_FITS = Draft202012Validator.TYPE_CHECKER.is_type


def standard_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy with standard keywords. Its subschemas are left as they are."""
    node = {
        key: _as_meant(key, value)
        for key, value in schema.items()
        if key not in _DROPPED and (value is not None or key in _KEPT_WHEN_NULL)
    }
    for key in node:
        if key.lower() in ("type", "properties", "required", "items") and key != key.lower():
            raise InputError(f"JSON Schema has no keyword {key}. Write {key.lower()}.")
    for key in ("description", "title"):
        if key in node:
            node[key] = str(node[key])
    if isinstance(default := node.get("default"), float) and not math.isfinite(default):
        _describe(node, "default", node.pop("default"))  # Python has these, and JSON doesn't
    _standardise_type(node)
    _unquote_values(node)
    _standardise_enum(node)
    _standardise_older_drafts(node)
    _standardise_examples(node)
    try:
        re.compile(node.get("pattern", ""))
    except (re.error, TypeError):
        _describe(node, "pattern", node.pop("pattern"))  # ECMAScript syntax that Python can't match
    return node


def unquoted(value: Any) -> Any:
    """The number or flag that a text spells, as `"50"` and `"true"` do. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return json.loads(text) if text in ("true", "false") or _NUMBER.fullmatch(text) else value


def is_set(holder: Any, flag: str) -> bool:
    """Whether a flag such as `required` is true, in quotes or not."""
    return isinstance(holder, dict) and unquoted(holder.get(flag)) is True


def check_keyword(key: str, value: Any) -> None:
    """Refuse a keyword whose value JSON Schema does not allow."""
    if key not in ("type", "description", "title", "default"):
        _check_keyword(json.dumps({key: value}))
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{key} is {value}, which JSON can't hold. Give a finite number, or leave it out.")


@lru_cache(maxsize=4096)  # the metaschema is slow, and a pool repeats the same few constraints
def _check_keyword(schema_json: str) -> None:
    try:
        Draft202012Validator.check_schema(json.loads(schema_json))
    except SchemaError as error:
        raise InputError(f"{schema_json[:80]} is not JSON Schema: {error.message[:120]}.") from None


def _describe(node: dict[str, Any], label: str, value: Any) -> None:
    """Tell the model what a validator can't enforce."""
    node["description"] = f"{node.get('description', '')} ({label}: {value})".strip()


def _as_meant(key: str, value: Any) -> Any:
    meant = unquoted(value)
    return meant if key in (_FLAGS if isinstance(meant, bool) else _NUMBERS) else value


def _unquote_values(node: dict[str, Any]) -> None:
    """Only where the type allows no text, so that a string's `"007"` or `"true"` stays one."""
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type", "string")]
    if "string" in kinds:
        return

    def meant(value: Any) -> Any:
        return unquoted(value) if any(_FITS(unquoted(value), kind) for kind in kinds) else value

    node.update({key: meant(node[key]) for key in ("default", "const", "example") if key in node})
    for key in ("enum", "examples"):
        if isinstance(node.get(key), list):
            node[key] = [meant(value) for value in node[key]]


def _standardise_type(node: dict[str, Any]) -> None:
    if "type" not in node:
        return
    written = node["type"] if isinstance(node["type"], list) else [node["type"]]
    kinds = [TYPES.get(str(name).strip().lower()) for name in written]
    if node.pop("nullable", False) is True:
        kinds.append("null")
        if isinstance(node.get("enum"), list) and None not in node["enum"]:
            node["enum"] = [*node["enum"], None]
    if kinds and None not in kinds:
        kinds = list(dict.fromkeys(kinds))
        node["type"] = kinds[0] if len(kinds) == 1 else kinds
    elif str(unknown := node.pop("type")).lower() not in ("any", ""):
        _describe(node, "type", unknown)


def _standardise_enum(node: dict[str, Any]) -> None:
    """BFCL has enums that no value of their type could satisfy."""
    kind, choices = node.get("type"), node.get("enum")
    if not (isinstance(kind, str) and isinstance(choices, list)) or any(_FITS(c, kind) for c in choices):
        return
    del node["enum"]
    if choices and kind == "array" and isinstance(items := node.get("items", {}), dict):
        node["items"] = {"enum": choices} | items
    elif choices:
        _describe(node, "one of", ", ".join(map(str, choices)))


def _standardise_older_drafts(node: dict[str, Any]) -> None:
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if positions := node.pop("items"):
            node["prefixItems"] = positions
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for name, needed in node.pop("dependencies", {}).items():
        key = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
        node[key] = node.get(key, {}) | {name: needed}
    if isinstance(node.get("required"), bool):
        del node["required"]  # the enclosing object has taken it up
    if isinstance(properties := node.get("properties"), dict) and isinstance(node.get("required", []), list):
        flagged = [name for name, schema in properties.items() if is_set(schema, "required")]
        if flagged:
            node["required"] = [*node.get("required", []), *flagged]


def _standardise_examples(node: dict[str, Any]) -> None:
    given = node.pop("examples", [])
    examples = list(given) if isinstance(given, list) else [given]
    examples += [node.pop(key) for key in ("example", "example_value") if key in node]
    if examples:
        node["examples"] = examples

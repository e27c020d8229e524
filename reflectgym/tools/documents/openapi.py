"""OpenAPI 3.0 and 3.1. Each operation is a tool."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.progress import warn
from reflectgym.tools.documents.dialects import is_set, standard_keywords, unquoted
from reflectgym.tools.documents.names import unused_name
from reflectgym.tools.documents.schemas import follow, is_read_only, object_schema, outline

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
# A body with other keywords would change its meaning if its fields stood beside the parameters.
_PLAIN_OBJECT = {
    "type",
    "properties",
    "required",
    "allOf",
    "description",
    "title",
    "example",
    "examples",
    "xml",
}

Json = dict[str, Any]


def is_openapi(value: Json) -> bool:
    """Whether this is an OpenAPI or a Swagger document."""
    return "openapi" in value or "swagger" in value


def read_openapi(document: Json) -> list[ToolSpec]:
    """A tool for each operation. A faulty operation is left out with a warning."""
    if not str(document.get("openapi")).startswith("3"):
        raise InputError("Only OpenAPI 3 is read. Convert this Swagger 2 document to it.")
    specs: list[ToolSpec] = []
    faults: list[str] = []
    for path, listed in (document.get("paths") or {}).items():
        if path.startswith("x-"):
            continue
        with _noting(faults, path):
            item = follow(listed, document) or {}
            for method, operation in item.items():
                if method.lower() in METHODS:
                    with _noting(faults, f"{method.upper()} {path}"):
                        specs.append(_read_operation(f"{method.lower()} {path}", operation, item, document))
    if faults and not specs:
        raise InputError(faults[0])
    for fault in faults:
        warn(f"An operation was left out. {fault}")
    return specs


@contextmanager
def _noting(faults: list[str], where: str) -> Iterator[None]:
    """One faulty operation doesn't cost the rest."""
    try:
        yield
    except InputError as error:
        faults.append(f"{where}: {error}")
    except KeyError as error:
        faults.append(f"{where}: An entry lacks the field {error}. Add it.")
    except (TypeError, AttributeError, ValueError) as error:
        faults.append(f"{where}: A field has the wrong type ({error}). Check it against OpenAPI.")


def _read_operation(route: str, operation: Json, path_item: Json, document: Json) -> ToolSpec:
    listed = [*(path_item.get("parameters") or []), *(operation.get("parameters") or [])]
    # An operation's parameter replaces the path's of the same name and place.
    parameters = {(p["name"], p["in"]): p for p in (follow(item, document) for item in listed)}
    schema: Json = {"properties": {}, "required": []}
    for (name, place), parameter in parameters.items():
        required = place == "path" or is_set(parameter, "required")
        name = f"{name}_{place}" if name in schema["properties"] else str(name)
        _add(schema, name, _schema_of(parameter, document), required)
    if body := follow(operation.get("requestBody"), document):
        _add_body(schema, body, document)
    limit = unquoted(operation.get("x-call-limit"))
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InputError("The call limit must be a whole number, 1 or more.")
    texts = [operation.get(key) or "" for key in ("summary", "description")]
    description = "\n".join(dict.fromkeys(str(text).strip() for text in texts if text))
    return ToolSpec(
        name=re.sub(r"[^\w.-]+", "_", str(operation.get("operationId") or route)).strip("_"),
        description=description or path_item.get("summary") or path_item.get("description") or route,
        parameters=object_schema(schema, document),
        returns=_returns(operation, document),
        call_limit=limit,
    )


def _add(schema: Json, name: str, value: Json, required: bool) -> None:
    name = unused_name(name, schema["properties"])
    schema["properties"][name] = value
    if required:
        schema["required"].append(name)


def _add_body(schema: Json, body: Json, document: Json) -> None:
    content, required = _schema_of(body, document), is_set(body, "required")
    fields = _fields(content, document)
    if not fields or not fields["properties"] or fields["properties"].keys() & schema["properties"].keys():
        _add(schema, "body", content, required)
        return
    schema["properties"] |= fields["properties"]
    read_only = {name for name, p in fields["properties"].items() if is_read_only(follow(p, document))}
    needed = [name for name in dict.fromkeys(fields["required"]) if name not in read_only]
    if required:
        schema["required"] += needed
    elif needed:
        schema["dependentRequired"] = {name: needed for name in fields["properties"] if [name] != needed}


def _fields(schema: Any, document: Json) -> Json | None:
    """The properties and required names of a plain object, through `allOf`. None for anything else."""
    schema = follow(schema, document)
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return None
    if unquoted(schema.get("additionalProperties")) or any(
        key not in _PLAIN_OBJECT and key != "additionalProperties" and not key.startswith("x-")
        for key in schema
    ):
        return None
    properties = dict(schema.get("properties") or {})
    required = list(standard_keywords(schema).get("required") or [])
    for part in schema.get("allOf", []):
        fields = _fields(part, document)
        if fields is None or fields["properties"].keys() & properties.keys():
            return None
        properties |= fields["properties"]
        required += fields["required"]
    return {"properties": properties, "required": required}


def _media(holder: Json) -> Json:
    """The JSON content of a body, parameter or response, or else its first."""
    content = holder.get("content") or {}
    preferred = sorted(content, key=lambda media_type: "json" not in media_type)
    return (content[preferred[0]] or {}) if preferred else holder


def _schema_of(holder: Json, document: Json) -> Json:
    media = _media(holder)
    schema = media.get("schema") or {}
    schema = {} if schema is True else dict(schema)
    if holder.get("description"):
        schema["description"] = holder["description"]
    examples = [follow(example, document) for example in (media.get("examples") or {}).values()]
    values = [example["value"] for example in examples if "value" in example]
    if values := [media["example"]] if "example" in media else values:
        schema["examples"] = values
    return schema


def _returns(operation: Json, document: Json) -> str:
    responses = {str(status): response for status, response in (operation.get("responses") or {}).items()}
    status = min((status for status in responses if status.startswith("2")), default="default")
    response = follow(responses.get(status), document) or {}
    parts = (
        str(response.get("description") or "").strip(),
        outline(_media(response).get("schema"), document),
    )
    return ": ".join(filter(None, parts))

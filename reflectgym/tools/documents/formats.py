"""The formats that list their tools one by one: function declarations, Seal-Tools and ToolBench."""

import json
import re
from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.tools.documents.dialects import unquoted
from reflectgym.tools.documents.schemas import object_schema, outline

_SCHEMA_FIELDS = ("parameters", "inputSchema", "input_schema")
_RESULT_FIELDS = ("returns", "outputSchema", "output_schema", "response")
_FIELDS_WITHOUT_PARAMETERS = {"name", "description", "strict", "call_limit", "returns"}


def is_declaration(value: dict[str, Any]) -> bool:
    """Whether this declares a function, as OpenAI, MCP, BFCL and `reflectgym tools` do."""
    # OpenAI lets `parameters` be left out, but many files that aren't tools have a name too.
    bare = value.keys() <= _FIELDS_WITHOUT_PARAMETERS or value.get("type") == "function"
    return "name" in value and (any(field in value for field in _SCHEMA_FIELDS) or bare)


def read_declaration(value: dict[str, Any]) -> list[ToolSpec]:
    """The one tool of a declaration. Its forms differ only in the names of their fields."""
    returns = _first(value, _RESULT_FIELDS)
    examples = _first(value, ("examples", "input_examples")) or []
    if not all(isinstance(example, dict) for example in examples):
        raise InputError("Write examples as a list of objects, each holding one call's arguments.")
    spec = ToolSpec(
        name=value["name"],
        description=str(_first(value, ("description", "title")) or "").strip(),
        parameters=object_schema(_first(value, _SCHEMA_FIELDS)),
        returns=returns if isinstance(returns, str) else outline(returns),
        call_limit=unquoted(value.get("call_limit")),
        examples=tuple(examples),
    )
    return [spec]


def _first(value: dict[str, Any], fields: tuple[str, ...]) -> Any:
    return next((value[field] for field in fields if value.get(field)), None)


def is_seal_tool(value: dict[str, Any]) -> bool:
    """Whether this is a line of Seal-Tools' `tool.jsonl`."""
    return "api_name" in value and "parameters" in value


def read_seal_tool(value: dict[str, Any]) -> list[ToolSpec]:
    """The one tool of such a line."""
    example = value.get("example")
    spec = ToolSpec(
        name=value["api_name"],
        description=(value.get("api_description") or "").strip(),
        parameters=object_schema({"properties": value["parameters"], "required": value.get("required")}),
        returns=outline({"properties": value.get("responses")}),
        examples=(example,) if isinstance(example, dict) else (),
    )
    return [spec]


def is_toolbench(value: dict[str, Any]) -> bool:
    """Whether this is a query's `api_list`, a tool's own file or a single API of ToolBench."""
    return "api_list" in value or {"tool_name", "api_name"} <= value.keys()


def read_toolbench(value: dict[str, Any]) -> list[ToolSpec]:
    """A tool for each API."""
    # A tool's own file names the tool once, above its APIs.
    shared = {key: value[key] for key in ("tool_name", "category_name") if key in value}
    return [_read_api(shared | api) for api in value.get("api_list", [value])]


def api_name(tool: str, api: str) -> str:
    """A name in ToolBench's pattern, `<api>_for_<tool>`."""
    return "_for_".join(re.sub(r"[\W_]+", "_", part).strip("_").lower() for part in (api, tool))


def _read_api(api: dict[str, Any]) -> ToolSpec:
    name = api["api_name"] if "api_name" in api else api["name"]
    required = api.get("required_parameters") or []
    properties: dict[str, Any] = {}
    for parameter in [*required, *(api.get("optional_parameters") or [])]:
        properties.setdefault(parameter["name"], _read_parameter(parameter))
    summary = (api.get("api_description") or api.get("description") or "").strip() or name
    origin = ", ".join(filter(None, (api["tool_name"], api.get("category_name"))))
    response = api.get("template_response") or ""
    return ToolSpec(
        name=api_name(api["tool_name"], name),
        description=f"{summary} ({origin})",
        parameters=object_schema({"properties": properties, "required": [p["name"] for p in required]}),
        returns=response if isinstance(response, str) else json.dumps(response, ensure_ascii=False),
    )


def _read_parameter(parameter: dict[str, Any]) -> dict[str, Any]:
    kind, description = parameter.get("type") or "any", (parameter.get("description") or "").strip()
    if kind.upper().startswith(("DATE", "TIME")):
        kind, description = "string", f"{description} {kind}".strip()
    # What ToolBench calls a default is a sample value: required parameters have one too.
    sample = parameter.get("default")
    return {"type": kind, "description": description or None, "example": None if sample == "" else sample}

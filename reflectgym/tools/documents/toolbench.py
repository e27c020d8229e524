"""ToolBench and StableToolBench: a query's `api_list`, a tool's own file, or a single API."""

import json
import re
from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.tools.documents.schemas import object_schema


def recognises(value: dict[str, Any]) -> bool:
    return "api_list" in value or {"tool_name", "api_name"} <= value.keys()


def read(value: dict[str, Any]) -> list[ToolSpec]:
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

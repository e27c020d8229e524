"""Seal-Tools' `tool.jsonl`."""

from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.tools.documents.outline import outline
from reflectgym.tools.documents.schemas import object_schema


def recognises(value: dict[str, Any]) -> bool:
    return "api_name" in value and "parameters" in value


def read(value: dict[str, Any]) -> list[ToolSpec]:
    example = value.get("example")
    spec = ToolSpec(
        name=value["api_name"],
        description=(value.get("api_description") or "").strip(),
        parameters=object_schema({"properties": value["parameters"], "required": value.get("required")}),
        returns=outline({"properties": value.get("responses")}),
        examples=(example,) if isinstance(example, dict) else (),
    )
    return [spec]

"""Function declarations: OpenAI's three forms, MCP, BFCL, and what `reflectgym tools` prints.

They are one format, apart from what the schema's field is called and a wrapper in OpenAI's chat form.
"""

from typing import Any

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError
from reflectgym.tools.documents.dialects import unquoted
from reflectgym.tools.documents.outline import outline
from reflectgym.tools.documents.schemas import object_schema

_SCHEMA_FIELDS = ("parameters", "inputSchema", "input_schema")
_RESULT_FIELDS = ("returns", "outputSchema", "output_schema", "response")
_FIELDS_WITHOUT_PARAMETERS = {"name", "description", "strict", "call_limit", "returns"}


def recognises(value: dict[str, Any]) -> bool:
    # OpenAI lets `parameters` be left out, but many files that aren't tools have a name too.
    bare = value.keys() <= _FIELDS_WITHOUT_PARAMETERS or value.get("type") == "function"
    return "name" in value and (any(field in value for field in _SCHEMA_FIELDS) or bare)


def read(value: dict[str, Any]) -> list[ToolSpec]:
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

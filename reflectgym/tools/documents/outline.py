"""What a tool returns, in a line."""

from typing import Any

from reflectgym.tools.documents.references import follow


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

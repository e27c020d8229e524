"""Following `$ref` inside one document. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote

from reflectgym.errors import InputError


def target_of(reference: Any, document: Any) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise InputError(
            f"$ref {reference} is not a path inside this document, and nothing is fetched. "
            "Bundle the document into one file."
        )
    node = document
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, ValueError, TypeError):
            raise InputError(f"$ref {reference} points at nothing. Define it, or mend the path.") from None
    return node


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

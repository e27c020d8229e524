"""`reflectgym tools`: list the tools in some documents, or rank them for a query."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError, check_choice, did_you_mean
from reflectgym.progress import note
from reflectgym.retrievers import RetrieverSettings, build_retriever, tool_text
from reflectgym.settings import Positive, read_settings, read_value
from reflectgym.tools.documents import read_tools

USAGE = (
    'reflectgym tools FILE... [format=table|jsonl] [query="..."] [k=N] '
    "[retriever=bm25|dense|fused] [retriever.model=NAME_OR_DIR]"
)
DEFAULT_K = 10
DESCRIPTION_CHARS = 200

_RETRIEVER_KEYS = {"retriever": "name"} | {f"retriever.{f.name}": f.name for f in fields(RetrieverSettings)}
_KEYS = ("format", "query", "k", *_RETRIEVER_KEYS)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

Listing = list[tuple[ToolSpec, float | None]]


def run(arguments: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    if {"-h", "--help"} & set(arguments):
        print(f"Usage: {USAGE}")
        return
    sources, settings = _split(arguments)
    form = settings.pop("format", "table")
    check_choice("format", form, ("table", "jsonl"))
    query = settings.pop("query", None)
    if (query is None and settings) or (query is not None and not query.strip()):
        raise InputError('Ranking tools needs a query that is not empty. Add query="...".')
    k = read_value(Positive, settings.pop("k", DEFAULT_K), "k")
    retriever = _retriever_settings(settings)

    specs = read_tools(*sources)
    listing: Listing = (
        [(spec, None) for spec in specs] if query is None else _rank(specs, query, k, retriever)
    )
    if form == "jsonl":
        _print_lines(listing)
    elif listing:
        _print_table(listing)
    note(f"Tools: {len(specs):,}" + ("" if query is None else f". Retrieved: {len(listing):,}"))


def _split(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    sources, settings = [], {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if equals and key in _KEYS:
            settings[key] = value
        elif argument.startswith("-") or (equals and "/" not in key and not Path(argument).exists()):
            raise InputError(f"There is no setting {key}.{did_you_mean(key, _KEYS)} Usage: {USAGE}")
        else:
            sources.append(argument)
    if not sources:
        raise InputError(f"Name a file, a folder or a module. Usage: {USAGE}")
    return sources, settings


def _retriever_settings(settings: dict[str, str]) -> RetrieverSettings:
    given = {_RETRIEVER_KEYS[key]: text for key, text in settings.items()}
    chosen = read_settings(RetrieverSettings, given, "retriever")
    if chosen.name == "bm25" and "retriever.model" in settings:
        raise InputError("BM25 uses no model. Add retriever=dense or retriever=fused.")
    return chosen


def _rank(specs: list[ToolSpec], query: str, k: int, settings: RetrieverSettings) -> Listing:
    by_name = {spec.name: spec for spec in specs}
    retriever = build_retriever(settings, {spec.name: tool_text(spec) for spec in specs})
    return [(by_name[hit.id], float(hit.score)) for hit in retriever.search(query, k)]


def _print_lines(listing: Listing) -> None:
    for spec, score in listing:
        extras = {"returns": spec.returns, "call_limit": spec.call_limit, "examples": spec.examples}
        record = {key: getattr(spec, key) for key in ("name", "description", "parameters")}
        record |= {key: value for key, value in extras.items() if value}
        print(json.dumps(record if score is None else record | {"score": score}))


def _print_table(listing: Listing) -> None:
    table = Table(box=None, pad_edge=False)
    ranked = listing[0][1] is not None
    for heading in ["Score"] * ranked + ["Name", "Parameters (* required)", "Description"]:
        table.add_column(heading, overflow="fold", no_wrap=heading == "Score")
    for spec, score in listing:
        description = " ".join(spec.description.split())
        if len(description) > DESCRIPTION_CHARS:
            description = f"{description[:DESCRIPTION_CHARS]}..."
        cells = ([f"{score:.3f}"] if ranked else []) + [
            spec.name,
            _parameter_names(spec.parameters),
            description,
        ]
        table.add_row(*(_CONTROL_CHARACTERS.sub(" ", cell) for cell in cells))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1_000  # a row a line, for grep
    console.print(table)


def _parameter_names(schema: Any) -> str:
    if not isinstance(schema, dict):
        return ""
    names = [name + "*" * (name in schema.get("required", ())) for name in schema.get("properties", {})]
    for key, joint in (("allOf", ", "), ("anyOf", " or "), ("oneOf", " or ")):
        names.append(joint.join(filter(None, map(_parameter_names, schema.get(key, ())))))
    return ", ".join(filter(None, names))

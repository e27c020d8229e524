"""Queries over the user's knowledge graph, given as triples."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError, ToolError
from reflectgym.io.files import RECORD_SUFFIXES, read_records, suffix_of
from reflectgym.io.tables import MissingColumnsError, match_key, read_table
from reflectgym.progress import warn
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

MAX_FACTS = 50
COLUMN_NAMES = (
    ("subject", "relation", "object"),
    ("subject", "predicate", "object"),
    ("head", "relation", "tail"),
)

Triple = tuple[str, ...]


def graph_tool(triples: str | Path) -> Tool:
    """A tool that finds facts in a file of triples."""
    facts = _read_triples(Path(triples).expanduser())
    facts_with: dict[tuple[int, str], set[int]] = defaultdict(set)
    for number, fact in enumerate(facts):
        for position, part in enumerate(fact):
            facts_with[position, match_key(part)].add(number)

    def graph_query(subject: str = "", relation: str = "", object: str = "", start: int = 1) -> str:
        """Find facts (subject | relation | object) in a knowledge graph. Leave out the parts that you seek.

        Args:
            start: The number of the first fact to show.
        """
        given = [(position, match_key(part)) for position, part in enumerate((subject, relation, object))]
        matches = [facts_with.get(key, set()) for key in given if key[1]]
        if not matches:
            raise ToolError("Give a subject, a relation or an object.")
        found = sorted(set.intersection(*matches))
        if not found:
            return "No facts match."
        if not 1 <= start <= len(found):
            raise ToolError(f"start must be from 1 to {len(found)}.")
        lines = [" | ".join(facts[number]) for number in found[start - 1 : start - 1 + MAX_FACTS]]
        if start + MAX_FACTS <= len(found):
            lines.append(f"({len(found):,} facts match. Use start={start + MAX_FACTS} for more.)")
        return "\n".join(lines)

    return tool_from_function(graph_query)


def _read_triples(path: Path) -> list[Triple]:
    names, rows = _read_rows(path)
    if not rows:
        raise InputError(f"{path} has no triples under its header.")
    if others := list(dict.fromkeys(name for row in rows for name in row if name not in names)):
        warn(f"A fact is its {', '.join(names)}. These columns of {path} are not read: {', '.join(others)}.")
    triples = []
    for number, row in enumerate(rows, 1):
        parts = [row.get(name) for name in names]
        if any(isinstance(part, list | dict) for part in parts):
            raise InputError(
                f"Triple {number} of {path} has a part with several values. Give each its own row."
            )
        triple = tuple("" if part is None else " ".join(str(part).split()) for part in parts)
        if not all(triple):
            raise InputError(
                f"Triple {number} of {path} has an empty part: {triple}. Fill it in or remove it."
            )
        triples.append(triple)
    return list(dict.fromkeys(triples))


def _read_rows(path: Path) -> tuple[tuple[str, ...], list[dict[str, Any]]]:
    """The names that the file gives the three parts, and its rows."""
    if suffix_of(path) in RECORD_SUFFIXES:
        written = read_records(path, parse_float=str)
        records = [{match_key(name): value for name, value in row.items()} for row in written]
        for names in COLUMN_NAMES:
            if records[0].keys() >= set(names):
                return names, records
    else:
        for names in COLUMN_NAMES:
            with suppress(MissingColumnsError):
                return names, read_table(path, names)
    choices = "; or ".join(", ".join(names) for names in COLUMN_NAMES)
    raise InputError(f"{path} doesn't name the parts of its triples. Give it the column names {choices}.")

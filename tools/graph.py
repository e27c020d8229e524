"""Queries over the user's knowledge graph, given as triples."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from reflectgym.errors import InputError, ToolError
from reflectgym.files import RECORD_SUFFIXES, read_records, suffix_of
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tables import MissingColumnsError, match_key, read_table
from reflectgym.tools.tool import Tool

MAX_FACTS = 50
COLUMN_NAMES = (
    ("subject", "relation", "object"),
    ("subject", "predicate", "object"),
    ("head", "relation", "tail"),
)

Triple = tuple[str, ...]


def graph_tool(triples: str | Path) -> Tool:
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
    triples = [tuple("" if part is None else str(part).strip() for part in row) for row in _read_rows(path)]
    if not triples:
        raise InputError(f"{path} has no triples under its header.")
    for number, triple in enumerate(triples, 1):
        if not all(triple):
            raise InputError(
                f"Triple {number} of {path} has an empty part: {triple}. Fill it in or remove it."
            )
    return list(dict.fromkeys(triples))


def _read_rows(path: Path) -> list[list[object]]:
    if suffix_of(path) in RECORD_SUFFIXES:
        records = [{match_key(name): value for name, value in row.items()} for row in read_records(path)]
        for names in COLUMN_NAMES:
            if records[0].keys() >= set(names):
                return [[record.get(name) for name in names] for record in records]
    else:
        for names in COLUMN_NAMES:
            with suppress(MissingColumnsError):
                return [[row[name] for name in names] for row in read_table(path, names)]
    choices = "; or ".join(", ".join(names) for names in COLUMN_NAMES)
    raise InputError(f"{path} doesn't name the parts of its triples. Give it the column names {choices}.")

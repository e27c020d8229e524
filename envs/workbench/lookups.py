"""The look-ups that a demonstration makes before a write, so that ids and addresses come from a result."""

import re
from collections.abc import Collection
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.workbench.office import ID_COLUMNS, NOW, Records, Row

MAX_PAGES = 3
# The labels don't say which look-ups settle a condition or a ranking, and to skip them would teach guessing.
_NEEDS_A_CHECK = re.compile(r"\b(if|free|fewest|popular|attendees)\b", re.IGNORECASE)
_QUOTED = re.compile(r"(?<!\w)'.*?'(?!\w)", re.DOTALL)
_ADDRESS = re.compile(r"[\w.]+@[\w.]+")


def needs_a_check(request: str) -> bool:
    """Whether the request depends on a condition or a ranking."""
    return bool(_NEEDS_A_CHECK.search(_QUOTED.sub("", request)))


def next_call(write: Call, records: Records, request: str, seen: str, made: Collection[Call]) -> Call | None:
    """The write if all that it names has been read, or else a look-up. None if the request suggests none."""
    for table, column in ID_COLUMNS.items():
        if (row_id := write.arguments.get(column)) and row_id not in seen:
            row = records.tables[table].get(row_id)
            search = _search(table, row, request.lower()) if row else None
            if search is None:
                return None
            pages = [Call(search.name, {**search.arguments, "page": n}) for n in range(2, MAX_PAGES + 1)]
            call = next((call for call in (search, *pages) if call not in made), None)
            return call and _with_known_addresses(call, request, seen, made)
    return _with_known_addresses(write, request, seen, made)


def _with_known_addresses(call: Call, request: str, seen: str, made: Collection[Call]) -> Call | None:
    for value in call.arguments.values():
        if isinstance(value, str) and _ADDRESS.fullmatch(value) and value not in seen:
            look_up = Call("company_directory_find_email_address", {"name": _first_name(value)})
            return look_up if _first_name(value) in request.lower() and look_up not in made else None
    return call


def _search(table: str, row: Row, request: str) -> Call | None:
    def named(*columns: str) -> dict[str, Any]:
        return {column: row[column] for column in columns if row[column] and row[column].lower() in request}

    def person(column: str) -> list[str]:
        return [name] if (name := _first_name(row[column])) in request else []

    if table == "emails":
        query = " ".join([*person("sender/recipient"), *named("subject").values()])
        return Call("email_search_emails", {"query": query}) if query else None
    if table == "events":
        query, day = (
            " ".join([*person("participant_email"), *named("event_name").values()]),
            row["event_start"][:10],
        )
        if query and re.search(r"\b(next|future)\b", request):
            return Call("calendar_search_events", {"query": query, "time_min": NOW})
        return Call("calendar_search_events", {"time_min": f"{day} 00:00:00", "time_max": f"{day} 23:59:59"})
    owner = {"assigned_to_email": row["assigned_to_email"]} if person("assigned_to_email") else {}
    if table == "tasks":
        return Call("project_management_search_tasks", owner) if owner else None
    filters = named("customer_name") or owner | named("product_interest", "status")
    return Call("customer_relationship_manager_search_customers", filters) if filters else None


def _first_name(address: str) -> str:
    return re.split(r"[.@]", address)[0]

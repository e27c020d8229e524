"""WorkBench's company directory, email and calendar."""

from datetime import timedelta
from typing import Literal

from reflectgym.envs.workbench.office import (
    NOW,
    Office,
    address,
    between,
    filled,
    has_words,
    moment,
    page_of,
    written_as,
)
from reflectgym.errors import ToolError
from reflectgym.tools.tool import ToolResult


def company_directory_find_email_address(office: Office, name: str = "") -> str:
    """List the colleagues' email addresses that hold this name."""
    return "\n".join(found for found in office.records.addresses if has_words(name, found)) or "No results."


def email_get_email_information_by_id(office: Office, email_id: str, field: str) -> str:
    """Read one field of an email: inbox/outbox, sender/recipient, subject, sent_datetime or body."""
    return office.field("emails", email_id, field)


def email_search_emails(
    office: Office, query: str = "", date_min: str = "", date_max: str = "", page: int = 1, page_size: int = 5
) -> str:
    """Find emails with all the query's words in subject, body or address, newest first. Dates: YYYY-MM-DD."""
    rows = between(office.tables["emails"].values(), "sent_datetime", date_min, date_max)
    rows = [row for row in rows if has_words(query, row["subject"], row["body"], row["sender/recipient"])]
    return page_of(sorted(rows, key=lambda row: row["sent_datetime"], reverse=True), page, page_size)


def email_send_email(office: Office, recipient: str, subject: str, body: str) -> ToolResult:
    """Send a new email to an address."""
    envelope = {"inbox/outbox": "outbox", "sender/recipient": address(recipient), "subject": filled(subject)}
    return office.add("emails", {**envelope, "sent_datetime": NOW, "body": filled(body)})


def email_delete_email(office: Office, email_id: str) -> ToolResult:
    """Delete an email."""
    return office.delete("emails", email_id)


def email_forward_email(office: Office, email_id: str, recipient: str) -> ToolResult:
    """Forward an email to an address."""
    email = office.row("emails", email_id)
    return email_send_email(office, recipient, f"FW: {email['subject']}", email["body"])


def email_reply_email(office: Office, email_id: str, body: str) -> ToolResult:
    """Reply to an email."""
    email = office.row("emails", email_id)
    return email_send_email(office, email["sender/recipient"], email["subject"], body)


def calendar_get_event_information_by_id(office: Office, event_id: str, field: str) -> str:
    """Read one field of a meeting: event_name, participant_email, event_start or duration."""
    return office.field("events", event_id, field)


def calendar_search_events(
    office: Office,
    query: str = "",
    time_min: str = "",
    time_max: str = "",
    page: int = 1,
    page_size: int = 10,
) -> str:
    """Find meetings by name or participant that end from time_min and start by time_max, earliest first.

    Times: YYYY-MM-DD HH:MM:SS.
    """
    first, last = time_min and moment(time_min), time_max and moment(time_max)
    if last and len(time_max) <= len("YYYY-MM-DD"):
        last += timedelta(days=1, seconds=-1)
    rows = []
    for row in office.tables["events"].values():
        start, length = moment(row["event_start"]), timedelta(minutes=int(row["duration"]))
        in_range = (not first or start + length >= first) and (not last or start <= last)
        if in_range and has_words(query, row["event_name"], row["participant_email"]):
            rows.append(row)
    return page_of(sorted(rows, key=lambda row: row["event_start"]), page, page_size)


def calendar_create_event(
    office: Office, event_name: str, participant_email: str, event_start: str, duration: str
) -> ToolResult:
    """Book a meeting. It starts at YYYY-MM-DD HH:MM:SS, and its duration is in minutes."""
    values = (event_name, participant_email, event_start, duration)
    checks = _EVENT_FIELDS.items()
    return office.add("events", {name: check(v) for (name, check), v in zip(checks, values, strict=True)})


def calendar_delete_event(office: Office, event_id: str) -> ToolResult:
    """Cancel a meeting."""
    return office.delete("events", event_id)


def calendar_update_event(
    office: Office,
    event_id: str,
    field: Literal["event_name", "participant_email", "event_start", "duration"],
    new_value: str,
) -> ToolResult:
    """Change one field of a meeting."""
    return office.update("events", event_id, field, _EVENT_FIELDS[field](new_value))


def _start(text: str) -> str:
    return written_as(text, "%Y-%m-%d %H:%M:%S")


def _minutes(text: str) -> str:
    if not (text.isdecimal() and len(text) <= 5):
        raise ToolError('Give the duration as whole minutes, such as "30".')
    return text


_EVENT_FIELDS = {
    "event_name": filled,
    "participant_email": address,
    "event_start": _start,
    "duration": _minutes,
}

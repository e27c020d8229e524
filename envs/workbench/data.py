"""Reading WorkBench's tables and tasks. A task's gold calls are run once, to learn what they change."""

import ast
from pathlib import Path

from reflectgym.actions import Call
from reflectgym.envs.workbench.office import ID_COLUMNS, Office, Records
from reflectgym.envs.workbench.tools import FUNCTIONS, LOOK_UPS, spec_of
from reflectgym.episode import Need, Task
from reflectgym.errors import InputError, ToolError
from reflectgym.io.copies import refuse_copies
from reflectgym.io.files import is_hidden, read_text, suffix_of
from reflectgym.io.hub import download_files
from reflectgym.io.tables import read_table
from reflectgym.tools.calls import argument_problem

SOURCE = "https://raw.githubusercontent.com/olly-styles/WorkBench/42f1b6dc1898/data"
TASKS = "queries_and_answers"
DOMAINS = (
    "analytics",
    "calendar",
    "customer_relationship_manager",
    "email",
    "multi_domain",
    "project_management",
)
TABLES = {
    "emails": ("emails.csv", "email_id inbox/outbox sender/recipient subject sent_datetime body"),
    "events": ("calendar_events.csv", "event_id event_name participant_email event_start duration"),
    "tasks": ("project_tasks.csv", "task_id task_name assigned_to_email list_name due_date board"),
    "customers": (
        "customer_relationship_manager_data.csv",
        "customer_id assigned_to_email customer_name customer_email customer_phone last_contact_date "
        "product_interest status follow_up_by notes",
    ),
    "visits": (
        "analytics_data.csv",
        "date_of_visit visitor_id session_duration_seconds traffic_source user_engaged",
    ),
}
ADDRESSES = "email_addresses.csv"
# Each of these can leave the same email in the outbox.
_SENDERS = ("email_send_email", "email_forward_email", "email_reply_email")


def download_workbench() -> Path:
    """Fetch the tables and the tasks, and return their folder."""
    names = [name for name, _ in TABLES.values()] + [f"{TASKS}/{domain}_{TASKS}.csv" for domain in DOMAINS]
    urls = {name: f"{SOURCE}/processed/{name}" for name in names}
    return download_files({**urls, ADDRESSES: f"{SOURCE}/raw/{ADDRESSES}"})


def read_workbench(path: Path) -> tuple[Records, list[Task]]:
    """Read the tables and tasks from their folder, a clone of the repository, or one file of tasks."""
    folder = path.parent.parent if path.is_file() else path
    folder = folder / "data" / "processed" if (folder / "data" / "processed").is_dir() else folder
    records = _read_records(folder)
    files = [path] if path.is_file() else _task_files(folder / TASKS)
    if not files:
        raise InputError(f"{folder} has no tasks. Put WorkBench's {TASKS} folder in it.")
    tasks = {file: _read_tasks(file, records) for file in files}
    refuse_copies({file: (task.question for task in found) for file, found in tasks.items()})
    return records, [task for found in tasks.values() for task in found]


def _task_files(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.glob("*")) if file.is_file() and not is_hidden(file.name)]
    tasks = [file for file in files if file.name.lower().removesuffix(".gz").endswith(f"_{TASKS}.csv")]
    if others := [file.name for file in files if file not in tasks and suffix_of(file) not in (".md", "")]:
        raise InputError(
            f"{', '.join(others)} in {folder} would be passed over. "
            f"Name each DOMAIN_{TASKS}.csv, or move it out of the folder."
        )
    return tasks


def _find(folder: Path, name: str) -> Path:
    for file in (folder / name, folder / f"{name}.gz", folder.parent / "raw" / name):
        if file.is_file():
            return file
    raise InputError(f"{folder} has no {name}. Set env.data= to the folder of WorkBench's tables.")


def _read_records(folder: Path) -> Records:
    rows = {
        table: read_table(_find(folder, name), columns.split()) for table, (name, columns) in TABLES.items()
    }
    tables = {table: {row[column]: row for row in rows[table]} for table, column in ID_COLUMNS.items()}
    for table, by_id in tables.items():
        if len(by_id) < len(rows[table]) or not all(map(str.isdecimal, by_id)):
            raise InputError(
                f"Give each row of {folder / TABLES[table][0]} its own {ID_COLUMNS[table]}, in digits."
            )
    return Records(tables, rows["visits"], read_text(_find(folder, ADDRESSES)).split())


def _read_tasks(file: Path, records: Records) -> list[Task]:
    domain = file.name.partition(".")[0].removesuffix(f"_{TASKS}")
    tasks = []
    for index, row in enumerate(read_table(file, ("query", "answer", "base_template"))):
        office = Office(records)
        try:
            needs = [need for text in ast.literal_eval(row["answer"]) for need in _run(_call(text), office)]
        except (ValueError, SyntaxError, TypeError, ToolError) as error:
            raise InputError(
                f"The answer of task {index + 1} in {file} can't be run: {error} "
                "Expected a list of calls such as 'email.delete_email.func(email_id=\"00000001\")'."
            ) from error
        changes = office.changes()
        tags = {"domain": domain, "changes": "some" if changes else "none"}
        extra = {"template": row["base_template"], "changes": changes}
        question, template = row["query"].strip(), row["base_template"]
        tasks.append(
            Task(f"{domain}-{index}", question, ("done",), tuple(needs), tags, extra, cluster=template)
        )
    return tasks


def _call(text: str) -> Call:
    match ast.parse(text.replace("\n", "\\n"), mode="eval").body:
        case ast.Call(func=function, args=[], keywords=keywords):
            name = ast.unparse(function).removesuffix(".func").replace(".", "_")
            if name in FUNCTIONS:
                return Call(name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords})
    raise ValueError(f"{text[:60]} is no call of a WorkBench tool.")


def _run(call: Call, office: Office) -> list[Need]:
    """The need that a gold call stands for. A call that changes nothing stands for none."""
    if problem := argument_problem(spec_of(call.name), call.arguments):
        raise ValueError(problem)
    result = FUNCTIONS[call.name](office, **call.arguments)
    effects = () if call.name in LOOK_UPS else result.evidence
    return [Need(call, _SENDERS if call.name in _SENDERS else (), effect) for effect in effects]

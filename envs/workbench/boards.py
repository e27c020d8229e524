"""WorkBench's project boards and its customer records (the CRM)."""

from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

from reflectgym.envs.workbench.office import (
    Office,
    address,
    between,
    containing,
    day,
    filled,
    one_of,
    page_of,
)
from reflectgym.tools.tool import ToolResult

ListName = Literal["Backlog", "In Progress", "In Review", "Completed"]
Board = Literal["Back end", "Front end", "Design"]
Stage = Literal["Qualified", "Won", "Lost", "Lead", "Proposal"]
PRODUCTS = ("Software", "Hardware", "Services", "Consulting", "Training")

_TASK_FIELDS: dict[str, Callable[[str], str]] = {
    "task_name": filled,
    "assigned_to_email": address,
    "list_name": partial(one_of, choices=get_args(ListName)),
    "due_date": day,
    "board": partial(one_of, choices=get_args(Board)),
}
_CUSTOMER_FIELDS: dict[str, Callable[[str], str]] = {
    "assigned_to_email": address,
    "customer_name": filled,
    "customer_email": address,
    "customer_phone": filled,
    "last_contact_date": day,
    "product_interest": partial(one_of, choices=PRODUCTS),
    "status": partial(one_of, choices=get_args(Stage)),
    "follow_up_by": day,
    "notes": filled,
}


def project_management_get_task_information_by_id(office: Office, task_id: str, field: str) -> str:
    """Read one field of a task: task_name, assigned_to_email, list_name, due_date or board."""
    return office.field("tasks", task_id, field)


def project_management_search_tasks(
    office: Office,
    task_name: str = "",
    assigned_to_email: str = "",
    list_name: str = "",
    due_date: str = "",
    board: str = "",
    page: int = 1,
    page_size: int = 25,
) -> str:
    """Find the tasks whose fields hold all the given values."""
    parts = dict(zip(_TASK_FIELDS, (task_name, assigned_to_email, list_name, due_date, board), strict=True))
    return page_of(containing(office.tables["tasks"].values(), **parts), page, page_size)


def project_management_create_task(
    office: Office, task_name: str, assigned_to_email: str, list_name: ListName, due_date: str, board: Board
) -> ToolResult:
    """Add a task to a board. It is due on YYYY-MM-DD."""
    values = zip(_TASK_FIELDS, (task_name, assigned_to_email, list_name, due_date, board), strict=True)
    return office.add("tasks", {name: _TASK_FIELDS[name](value) for name, value in values})


def project_management_delete_task(office: Office, task_id: str) -> ToolResult:
    """Delete a task."""
    return office.delete("tasks", task_id)


def project_management_update_task(office: Office, task_id: str, field: str, new_value: str) -> ToolResult:
    """Move, reassign or edit a task: set its task_name, assigned_to_email, list_name, due_date or board."""
    return office.update("tasks", task_id, field, _TASK_FIELDS[one_of(field, list(_TASK_FIELDS))](new_value))


def customer_relationship_manager_search_customers(
    office: Office,
    customer_name: str = "",
    customer_email: str = "",
    product_interest: str = "",
    status: str = "",
    assigned_to_email: str = "",
    last_contact_date_min: str = "",
    last_contact_date_max: str = "",
    follow_up_by_min: str = "",
    follow_up_by_max: str = "",
    page: int = 1,
    page_size: int = 10,
) -> str:
    """Find the customers in the CRM whose fields hold all the given values. Dates: YYYY-MM-DD."""
    rows = containing(
        office.tables["customers"].values(),
        customer_name=customer_name,
        customer_email=customer_email,
        product_interest=product_interest,
        status=status,
        assigned_to_email=assigned_to_email,
    )
    rows = between(rows, "last_contact_date", last_contact_date_min, last_contact_date_max)
    return page_of(between(rows, "follow_up_by", follow_up_by_min, follow_up_by_max), page, page_size)


def customer_relationship_manager_update_customer(
    office: Office, customer_id: str, field: str, new_value: str
) -> ToolResult:
    """Change one field of a customer in the CRM, such as status or assigned_to_email."""
    check = _CUSTOMER_FIELDS[one_of(field, list(_CUSTOMER_FIELDS))]
    return office.update("customers", customer_id, field, check(new_value))


def customer_relationship_manager_add_customer(
    office: Office,
    customer_name: str,
    assigned_to_email: str,
    status: Stage,
    customer_email: str = "",
    customer_phone: str = "",
    last_contact_date: str = "",
    product_interest: str = "",
    notes: str = "",
    follow_up_by: str = "",
) -> ToolResult:
    """Add a customer to the CRM. Dates: YYYY-MM-DD."""
    given = (address(assigned_to_email), filled(customer_name), customer_email, customer_phone)
    given_too = (last_contact_date, product_interest, status, follow_up_by, notes)
    values = zip(_CUSTOMER_FIELDS, (*given, *given_too), strict=True)
    return office.add("customers", {name: value and _CUSTOMER_FIELDS[name](value) for name, value in values})


def customer_relationship_manager_delete_customer(office: Office, customer_id: str) -> ToolResult:
    """Delete a customer from the CRM."""
    return office.delete("customers", customer_id)

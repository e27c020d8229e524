import datetime
import socket
from enum import Enum
from typing import Annotated

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from reflectgym import InputError, ToolError
from reflectgym.tools.documents import tool_from_function


class Seat(Enum):
    AISLE = "aisle"


class Part(BaseModel):
    name: str
    parts: list["Part"] = []


def book(day: datetime.date, seat: Seat, bags: Annotated[int, Field(ge=0)] = 1) -> str:
    """Book a seat.

    Args:
        day: When to leave.

    Returns:
        The booking.
    """
    return f"{day:%A} {seat.name} {bags}"


def test_the_signature_and_docstring_describe_the_tool():
    spec = tool_from_function(book, call_limit=2).spec
    assert (spec.name, spec.description, spec.returns, spec.call_limit) == (
        "book",
        "Book a seat.",
        "The booking.",
        2,
    )
    assert spec.parameters["required"] == ["day", "seat"]
    assert spec.parameters["properties"]["day"] == {
        "type": "string",
        "format": "date",
        "description": "When to leave.",
    }
    assert spec.parameters["properties"]["seat"]["enum"] == ["aisle"]
    assert spec.parameters["properties"]["bags"] == {"type": "integer", "minimum": 0, "default": 1}


def test_arguments_get_their_annotated_types():
    call = tool_from_function(book).function
    assert call(day="2024-01-01", seat="aisle") == "Monday AISLE 1"
    with pytest.raises(ToolError, match="day: "):
        call(day="soon", seat="aisle")


def test_an_async_function_takes_and_returns_recursive_models():
    async def first(whole: "Part") -> Part:
        return whole.parts[0]

    tool = tool_from_function(first)
    assert tool.function(whole={"name": "car", "parts": [{"name": "wheel"}]}) == {
        "name": "wheel",
        "parts": [],
    }
    assert not Draft202012Validator(tool.spec.parameters).is_valid({"whole": {"name": "car", "parts": [{}]}})


def test_any_parameter_name_and_kind_works():
    def echo(first: int, /, schema: str, _id: str, *, size: int = Field(3, description="How many."), **rest):
        return [first, schema, _id, size, rest]

    tool = tool_from_function(echo)
    assert tool.function(first=1, schema="s", _id="007", more=2) == [1, "s", "007", 3, {"more": 2}]
    assert tool.spec.parameters["properties"]["size"]["description"] == "How many."


def test_what_a_call_cannot_supply_is_refused():
    def total(*numbers: int): ...
    def send(channel: socket.socket): ...

    for function in (total, send):
        with pytest.raises(InputError, match=function.__name__):
            tool_from_function(function)

"""Nothing is lost from real documents, by counts that don't use the readers."""

import pytest
from jsonschema import Draft202012Validator

from reflectgym.io.files import read_json_values, read_records
from reflectgym.tools.documents import parse_tools, read_tools


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)


def names_in(schema):
    return sorted(schema.get("properties", {})), sorted(set(schema.get("required", [])))


def test_declarations_keep_every_tool_and_parameter(real_data):
    patterns = [
        "tool_formats/mcp/*.json*",
        "tool_formats/openai/*.json",
        "workbench/*.json",
        "bfcl/*_simple*.gz",
    ]
    for path in (path for pattern in patterns for path in real_data.glob(pattern)):
        written = [
            names_in(item[key])
            for item in objects_in(read_json_values(path))
            for key in ("parameters", "inputSchema")
            if isinstance(item.get("name"), str) and key in item
        ]
        assert {str(names_in(spec.parameters)) for spec in read_tools(path)} == set(map(str, written)), path


def test_toolbench_keeps_every_api_and_parameter(real_data):
    for path in [*real_data.glob("tool_formats/toolbench/*.json"), *real_data.glob("stabletoolbench/*.gz")]:
        for api in (api for query in read_records(path) for api in query["api_list"]):
            required, optional = (
                {p["name"] for p in api[f"{kind}_parameters"]} for kind in ("required", "optional")
            )
            assert names_in(parse_tools(api)[0].parameters) == (sorted(required | optional), sorted(required))


def test_seal_tools_keeps_every_tool_and_parameter(real_data):
    written = {
        row["api_name"]: list(row["parameters"])
        for row in read_records(real_data / "seal_tools/tool.jsonl.gz")
    }
    read = {spec.name: list(spec.parameters["properties"]) for spec in read_tools(real_data / "seal_tools")}
    assert read == written


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("v3.0_petstore.yaml", [1, 3, 1]),
        ("v3.0_petstore-expanded.json", [2, 2, 1, 1]),
        ("v3.0_uspto.json", [0, 2, 5]),
        ("v3.1_tictactoe.json", [0, 2, 3]),
    ],
)
def test_openapi_keeps_every_operation_and_parameter(real_data, name, counts):
    specs = read_tools(real_data / "tool_formats" / "openapi" / name)
    assert [len(spec.parameters["properties"]) for spec in specs] == counts


def test_every_sample_gives_valid_json_schema(real_data):
    for spec in read_tools(real_data / "tool_formats"):
        Draft202012Validator.check_schema(spec.parameters)
        assert spec.parameters["type"] == "object"

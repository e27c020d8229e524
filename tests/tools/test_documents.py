import copy
import gzip
import json
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from reflectgym import InputError
from reflectgym.tools.documents import parse_tools, read_tools

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}
MCP_WEATHER = {"name": "weather", "description": "Today's weather.", "inputSchema": SCHEMA}


def parameters_of(properties, **rest):
    (spec,) = parse_tools({"name": "tool", "parameters": {"type": "dict", "properties": properties, **rest}})
    Draft202012Validator.check_schema(spec.parameters)
    return spec.parameters


@pytest.mark.parametrize(
    "document",
    [
        WEATHER,
        {"model": "any", "functions": [WEATHER]},
        {"tools": [{"type": "function", "function": WEATHER}]},
        [{"type": "function", "strict": True, **WEATHER}],
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP_WEATHER]}},
        [{"server_name": "a", "tools": [MCP_WEATHER]}, {"server_name": "b", "tools": [MCP_WEATHER]}],
        {"id": "simple_0", "question": [], "function": [WEATHER]},
        {
            "api_name": "weather",
            "api_description": "Today's weather.",
            "parameters": {"city": {"type": "str"}},
            "required": ["city"],
        },
    ],
)
def test_every_form_gives_the_same_tool(document):
    before = copy.deepcopy(document)
    (spec,) = parse_tools(document)
    assert (spec.name, spec.description, spec.parameters) == ("weather", "Today's weather.", SCHEMA)
    assert document == before


def test_toolbench_defaults_are_examples():
    day = {"name": "day", "type": "DATE (YYYY-MM-DD)", "description": "", "default": "2020-01-02"}
    api = {
        "name": "High Tide",
        "required_parameters": [day],
        "optional_parameters": [{"name": "depth", "type": "NUMBER", "default": 0}],
        "template_response": {"time": "str"},
    }
    (spec,) = parse_tools({"tool_name": "Sea-API", "api_list": [api]})
    assert (spec.name, spec.returns) == ("high_tide_for_sea_api", '{"time": "str"}')
    assert spec.parameters["required"] == ["day"]
    assert spec.parameters["properties"] == {
        "day": {"type": "string", "description": "DATE (YYYY-MM-DD)", "examples": ["2020-01-02"]},
        "depth": {"type": "number", "examples": [0]},
    }


@pytest.mark.parametrize(
    ("schema", "accepted", "refused"),
    [
        ({"type": "tuple", "items": {"type": "float"}}, [1.5], ["a"]),
        ({"type": "array", "items": {"type": "string"}, "enum": ["a", "b"]}, ["a"], ["c"]),
        ({"type": "boolean", "enum": ["True", "False"]}, True, "True"),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "array", "items": [{"type": "int"}], "additionalItems": False}, [1], [1, 2]),
        ({"type": "dict", "properties": {"a": {"type": "any", "required": True}}}, {"a": []}, {}),
        ({"type": "string", "pattern": r"\p{L}+"}, "é", 1),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    ],
)
def test_dialects_keep_their_meaning(schema, accepted, refused):
    validator = Draft202012Validator(parameters_of({"x": schema}))
    assert validator.is_valid({"x": accepted})
    assert not validator.is_valid({"x": refused})


def test_names_and_values_that_look_like_keywords_are_left_alone():
    properties = {
        name: {"type": "object", "default": {"type": "dict", "$ref": "elsewhere"}}
        for name in ("type", "$ref", "optional", "required", "definitions")
    }
    assert parameters_of(properties)["properties"] == properties


def test_a_recursive_reference_is_kept_under_defs():
    node = {"properties": {"size": {"type": "int"}, "next": {"$ref": "#/definitions/Node"}}}
    schema = parameters_of({"head": {"$ref": "#/definitions/Node"}}, definitions={"Node": node})
    validator = Draft202012Validator(schema)
    assert list(schema["$defs"]) == ["Node"]
    assert validator.is_valid({"head": {"next": {"next": {"size": 1}}}})
    assert not validator.is_valid({"head": {"next": {"next": {"size": "one"}}}})


def test_shared_definitions_do_not_multiply():
    levels = {
        f"L{n}": {"properties": {key: {"$ref": f"#/$defs/L{n + 1}"} for key in "ab"}} for n in range(300)
    }
    schema = parameters_of({"x": {"$ref": "#/$defs/L0"}}, **{"$defs": levels | {"L300": {"type": "int"}}})
    assert len(json.dumps(schema)) < 100_000


def test_different_tools_of_one_name_are_renamed_with_a_warning(capsys):
    other, taken = WEATHER | {"description": "Tomorrow's."}, WEATHER | {"name": "weather_2"}
    specs = parse_tools([WEATHER, other, WEATHER, taken])
    assert [spec.name for spec in specs] == ["weather", "weather_3", "weather_2"]
    assert "weather to weather_3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": {"properties": {"a": {"$ref": "other.json#/a"}}}}, "nothing is fetched"),
        ({"parameters": {"properties": {"a": {"$ref": "#/nowhere"}}}}, "points at nothing"),
        ({"parameters": {"properties": {"a": {"$ref": "#/properties/a"}}}}, "only to itself"),
        ({"parameters": {"properties": {"a": {"minimum": "low"}}}}, "not JSON Schema"),
        ({"parameters": {"properties": {"a": "string"}}}, "not a schema"),
        ({"parameters": {"city": {"type": "string"}}}, 'under "properties"'),
        ({"parameters": {"city": "string"}}, 'under "properties"'),
        ({"parameters": {"Properties": {}}}, "Write properties"),
        ({"parameters": {"type": "array"}}, "Make it object"),
        ({"parameters": ["city"]}, "must be JSON Schema"),
        ({"parameters": {"properties": {"a": {"minimum": float("nan")}}}}, "finite"),
        ({"name": 7}, "name 7"),
        ({"call_limit": 0}, "call limit"),
    ],
)
def test_a_faulty_tool_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        parse_tools([WEATHER | change])


@pytest.mark.parametrize("text", ["", "[]", "a,b\n1,2", '{"name": "app", "version": "1"}', "[1]", "null"])
def test_another_kind_of_file_gets_the_list_of_formats(tmp_path, text):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(InputError, match=r"file\.json.*OpenAPI"):
        read_tools(tmp_path / "file.json")


def test_a_folder_is_read_whole_and_says_what_it_left_out(tmp_path, capsys):
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(json.dumps(WEATHER).encode()))
    (tmp_path / "b.yml").write_text("name: ping\n")
    (tmp_path / "queries.json").write_text('[{"query": "Rain?"}]')
    assert [spec.name for spec in read_tools(tmp_path)] == ["weather", "ping"]
    assert "queries.json" in capsys.readouterr().err
    (tmp_path / "c.json").write_text(json.dumps([WEATHER, {"nmae": "typo"}]))
    with pytest.raises(InputError, match="nmae"):
        read_tools(tmp_path)


def test_yaml_has_only_json_values(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "name: a\nparameters:\n  properties:\n"
        "    on: {enum: [NO, 12:30, 2020-01-02, 007, 7, 1e3, true, null]}"
    )
    (spec,) = read_tools(tmp_path / "a.yaml")
    assert spec.parameters["properties"]["on"]["enum"] == [
        "NO",
        "12:30",
        "2020-01-02",
        "007",
        7,
        1e3,
        True,
        None,
    ]


def test_yaml_aliases_that_multiply_are_refused(tmp_path):
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))]
    (tmp_path / "a.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError, match="aliases"):
        read_tools(tmp_path / "a.yaml")


def test_importing_needs_no_torch():
    code = "import sys, reflectgym.tools.sources, reflectgym.cli.tools; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

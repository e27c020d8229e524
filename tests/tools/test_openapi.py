import pytest
from jsonschema import Draft202012Validator

from reflectgym import InputError
from reflectgym.tools.documents import parse_tools

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
FOLDER = {"$ref": "#/components/schemas/Folder"}
COMPONENTS = {
    "parameters": {"Id": {"name": "id", "in": "path", "schema": NUMBER}},
    "schemas": {
        "Folder": {
            "type": "object",
            "required": ["title", "created"],
            "properties": {
                "title": TEXT,
                "created": TEXT | {"readOnly": True},
                "children": {"type": "array", "items": FOLDER},
            },
        }
    },
}


def tool(**operation):
    shared = [{"$ref": "#/components/parameters/Id"}, {"name": "page", "in": "query", "schema": TEXT}]
    paths = {"/folders/{id}": {"parameters": shared, "put": operation}}
    (spec,) = parse_tools({"openapi": "3.0.3", "paths": paths, "components": COMPONENTS})
    Draft202012Validator.check_schema(spec.parameters)
    return spec


def body(schema, required=True):
    return {"required": required, "content": {"text/plain": {}, "application/json": {"schema": schema}}}


def test_an_operation_inherits_and_overrides_its_paths_parameters():
    own = [{"name": "page", "in": "query", "schema": NUMBER}, {"name": "id", "in": "header", "schema": TEXT}]
    spec = tool(parameters=own)
    assert spec.name == "put_folders_id"
    assert spec.parameters["properties"] == {"id": NUMBER, "page": NUMBER, "id_header": TEXT}
    assert spec.parameters["required"] == ["id"]


def test_a_recursive_bodys_fields_become_parameters():
    schema = tool(requestBody=body({"allOf": [FOLDER, {"properties": {"colour": TEXT}}]})).parameters
    assert list(schema["properties"]) == ["id", "page", "title", "created", "children", "colour"]
    assert schema["required"] == ["id", "title"]
    validator = Draft202012Validator(schema)
    assert validator.is_valid(
        {"id": 1, "title": "a", "children": [{"title": "b", "children": [{"title": "c"}]}]}
    )
    assert not validator.is_valid(
        {"id": 1, "title": "a", "children": [{"title": "b", "children": [{"title": 3}]}]}
    )


def test_an_optional_body_needs_its_fields_only_when_it_is_sent():
    validator = Draft202012Validator(tool(requestBody=body(FOLDER, required=False)).parameters)
    assert validator.is_valid({"id": 1})
    assert not validator.is_valid({"id": 1, "children": []})


@pytest.mark.parametrize(
    "schema", [{"type": "array", "items": TEXT}, {"properties": {"id": TEXT}}, {"oneOf": [TEXT, NUMBER]}]
)
def test_a_body_that_cannot_be_flattened_is_one_parameter(schema):
    assert tool(requestBody=body(schema)).parameters["properties"] == {
        "id": NUMBER,
        "page": TEXT,
        "body": schema,
    }


def test_the_response_and_the_call_limit_are_kept():
    response = {"description": "Saved", "content": {"application/json": {"schema": FOLDER}}}
    spec = tool(responses={"404": {"description": "Gone"}, "201": response}, **{"x-call-limit": 2})
    assert spec.returns.startswith("Saved: {title: string")
    assert spec.call_limit == 2


def test_a_fault_names_its_operation():
    with pytest.raises(InputError, match=r"PUT /folders/\{id\}.*Bundle"):
        tool(requestBody=body({"$ref": "folder.yaml"}))


def test_swagger_2_is_refused():
    with pytest.raises(InputError, match="Swagger 2"):
        parse_tools({"swagger": "2.0", "paths": {}})

from reflectgym.tools.documents import parse_tools


def read(paths):
    return parse_tools({"openapi": "3.0.1", "paths": paths})


def query(name, schema, **more):
    return {"name": name, "in": "query", "schema": schema, **more}


def test_quoted_numbers_and_flags_are_read_as_meant():
    size = {"type": "integer", "minimum": "1", "maximum": "40", "exclusiveMaximum": "true", "default": "10"}
    parameters = [
        query("size", size, required="true"),
        query("deck", {"type": "integer", "enum": ["1", "2"], "nullable": "true"}, required="false"),
        query("code", {"type": "string", "enum": ["7", "true"], "default": "7", "maxLength": "4"}),
    ]
    (spec,) = read({"/ferries": {"get": {"parameters": parameters, "x-call-limit": "3"}}})
    assert spec.parameters["properties"] == {
        "size": {"type": "integer", "minimum": 1, "exclusiveMaximum": 40, "default": 10},
        "deck": {"type": ["integer", "null"], "enum": [1, 2, None]},
        "code": {"type": "string", "enum": ["7", "true"], "default": "7", "maxLength": 4},
    }
    assert (spec.parameters["required"], spec.call_limit) == (["size"], 3)


def test_a_bodys_quoted_flags_count():
    fields = {"port": {"type": "string", "required": "true"}, "id": {"type": "string", "readOnly": "true"}}
    schema = {"properties": fields, "required": ["id"], "additionalProperties": "false"}
    body = {"required": "True", "content": {"application/json": {"schema": schema}}}
    (spec,) = read({"/ferries": {"post": {"requestBody": body}}})
    assert (list(spec.parameters["properties"]), spec.parameters["required"]) == (["port", "id"], ["port"])


def test_a_faulty_operation_is_named_and_the_rest_are_read(capsys):
    paths = {
        "/ferries": {"get": {}, "put": {"parameters": [query("size", {"maximum": "many"})]}},
        "/ports": {"get": {"parameters": [{"name": "lost"}]}, "post": {}},
        "/tides": {"$ref": "tides.yaml"},
    }
    assert [spec.name for spec in read(paths)] == ["get_ferries", "post_ports"]
    said = capsys.readouterr().err
    assert all(name in said for name in ("PUT /ferries", "GET /ports", "/tides"))

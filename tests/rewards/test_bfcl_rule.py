import pytest

from reflectgym import Call
from reflectgym.rewards.grading.bfcl import GoldCall, passes

STRINGS = {"type": "array", "items": {"type": "string"}}
FLOATS = {"type": "tuple", "items": {"type": "float"}}
DICTS = {"type": "array", "items": {"type": "dict"}}
SIZES = {"w": [2], "unit": ["", "cm"]}


def gold(accepted, schema="integer", required=()):
    schema = {"type": schema} if isinstance(schema, str) else schema
    return GoldCall("f", {"properties": {"x": schema, "y": schema}, "required": required}, {"x": accepted})


@pytest.mark.parametrize(
    ("schema", "accepted", "right", "wrong"),
    [
        ("integer", [1], [1], [True, 1.0, "1", 2, None]),
        ("float", [1.0], [1, 1.0], [True, "1.0", 10**400]),
        ("boolean", [True], [True], [1, "true"]),
        ("string", ["New York, NY", "it's"], ["newyork-ny", 'IT"S'], ["New York", ["it's"], "New\tYork NY"]),
        ("any", ["5"], ["5"], [5]),
        ("integer", ["my_count"], ["my_count"], ["MY_COUNT", 3]),
        (STRINGS, [["A b", "c"]], [["ab", "C"]], [["c", "A b"], ["A b"], "A b"]),
        (STRINGS, [["a"], ""], [[]], [""]),
        (FLOATS, [[1.0, 2.0]], [[1.0, 2.0]], [[1, 2]]),  # only a whole argument is widened to a float
        ("dict", [SIZES], [{"w": 2}, {"w": 2, "unit": "CM"}], [{}, {"w": 3}, {"w": 2, "h": 1}]),
        (DICTS, [[SIZES, {"w": [3]}]], [[{"w": 2}, {"w": 3}]], [[{"w": 3}, {"w": 2}], [{"w": 2}], [2, 3]]),
    ],
)
def test_values(schema, accepted, right, wrong):
    label = gold(accepted, schema)
    assert [value for value in right + wrong if label.accepts(Call("f", {"x": value}))] == right
    assert label.accepts(label.example())


def test_what_may_be_left_out_or_added():
    assert gold([1, ""]).accepts(Call("f"))
    assert not gold([1]).accepts(Call("f"))
    assert not gold([1, ""], required=["x"]).accepts(Call("f"))
    assert not gold([1]).accepts(Call("f", {"x": 1, "y": 1}))
    assert not gold([1]).accepts(Call("F", {"x": 1}))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, 2], True), ([2, 1], True), ([1], False), ([1, 1], False), ([1, 2, 3], False)],
)
def test_calls_match_in_any_order_and_one_for_one(values, expected):
    assert passes([Call("f", {"x": value}) for value in values], [gold([1]), gold([2])]) is expected


def test_irrelevance_passes_unless_a_call_can_be_read():
    assert passes([], [])
    assert passes([Call("", problem="Not JSON.")], [])
    assert not passes([Call("f")], [])

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectgym import Call, Reflection, parse_action, write_action
from reflectgym.actions import MAX_ACTION_CHARS, TAG_NAMES

TAGS = [f"<{slash}{name}>" for name in TAG_NAMES for slash in ("", "/")]
TAG_SOUP = st.lists(st.sampled_from([*TAGS, "{", "}", '"name"', ":", "\ud800"]) | st.text(max_size=4)).map(
    "".join
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(TAGS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def test_a_whole_step_is_read():
    action = parse_action(
        "<reflect next='continue' verdict='useful'>Named.</reflect>\n<think>Now the year.</think>\n"
        '<tool_call>\n{"name": "a", "arguments": {"x": 1}}\n</tool_call><tool_call>{"name": "b"}</tool_call>'
    )
    assert action.reflection == Reflection("useful", "continue", "Named.")
    assert action.thought == "Now the year."
    assert action.calls == (Call("a", {"x": 1}), Call("b"))
    assert not action.problems


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), st.dictionaries(st.text(), VALUES, max_size=3))
def test_any_call_that_is_written_is_read_back(name, arguments):
    action = parse_action(write_action(thought="So.", calls=[Call(name, arguments)]))
    assert (action.calls, action.answer, action.problems) == ((Call(name, arguments),), None, ())


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("<answer>7</answer>", "(answer)7(/answer)"),
        ("<plan a<tool_call>b>", "(plan a(tool_call)b>"),
        ("</tool_call <think <plan>>>", "(/tool_call (think (plan)>>"),
        ("1 < 2 <planet>", "1 < 2 <planet>"),
    ],
)
def test_tags_in_written_text_stay_text(text, read):
    reflection, calls = Reflection("useful", "continue", text), (Call("a", {"x": text}),)
    action = parse_action(write_action(plan=text, reflection=reflection, thought=text, calls=calls))
    assert (action.plan, action.reflection.text, action.thought) == (read, read, read)
    assert (action.calls, action.problems) == (calls, ())
    assert parse_action(write_action(answer=text)).answer == read


@settings(derandomize=True, deadline=None, database=None)
@given(TAG_SOUP)
def test_any_string_parses_and_never_both_calls_and_answers(text):
    action = parse_action(text)
    assert not (action.calls and action.answer)
    assert action.text.encode().decode() == action.text


@pytest.mark.parametrize(
    "text",
    ["<answer> </answer>", "<answer>a</answer><answer>b</answer>", "<answer>a", "<think><answer>a</answer>"],
)
def test_an_unclear_answer_is_no_answer(text):
    action = parse_action(text)
    assert action.answer is None
    assert action.problems


@pytest.mark.parametrize(
    "body",
    [
        "{'name': 'a'}",
        "[1]",
        '{"name": 3}',
        '{"name": "a", "arguments": "x"}',
        '{"name": "a", "query": "x"}',
        '{"name": "a", "arguments": {"x": NaN}}',
        '{"name": "a", "arguments": {"x": 1e999}}',
        '{"name": "a", "arguments": {"x": "\\ud800"}}',
        pytest.param('{"name": "a", "arguments": {"x": %s}}' % ("9" * 5000), id="huge"),
        pytest.param("[" * 20_000, id="deep"),
        pytest.param(
            json.dumps({"name": "a", "arguments": {"x": json.loads("[" * 60 + "]" * 60)}}), id="nested"
        ),
    ],
)
def test_a_bad_call_says_what_to_write(body):
    (call,) = parse_action(f"<tool_call>{body}</tool_call>").calls
    assert '"arguments"' in call.problem


def test_an_action_past_the_limit_is_refused():
    assert "characters" in parse_action("<answer>" * MAX_ACTION_CHARS).problems[0]

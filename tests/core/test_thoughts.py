"""What a reasoning model drafts is no action, and what an argument quotes is no tag."""

import json

import pytest

from reflectgym import Call, parse_action
from reflectgym.actions import MAX_ACTION_CHARS, TAG_NAMES

REAL = '<tool_call>{"name": "weigh", "arguments": {"what": "salt"}}</tool_call>'
DRAFTS = [
    '<tool_call>{"name": "burn", "arguments": {}}</tool_call>',
    '<tool_call>{"name": "burn", "arguments": {"what": "sa',
    "<answer>nine</answer>",
    "I must use <answer> and <plan>",
    '<reflect verdict="wrong">no</reflect>',
]


@pytest.mark.parametrize("draft", DRAFTS)
def test_all_before_a_lone_closing_tag_is_thought(draft):
    action = parse_action(f"Perhaps {draft} or not.\n</think>\n\n{REAL}")
    assert (action.calls, action.answer, action.problems) == ((Call("weigh", {"what": "salt"}),), None, ())
    assert (action.thought, action.reflection) == (f"Perhaps {draft} or not.", None)
    assert parse_action(f"{draft}</think><answer>ten</answer>").answer == "ten"


@pytest.mark.parametrize("tag", [f"<{slash}{name}>" for name in TAG_NAMES for slash in ("", "/")])
def test_a_tag_in_a_json_string_is_text(tag):
    arguments = {"note": f'a "quoted" {tag} and \\{tag}'}
    quoting = f"<tool_call>\n{json.dumps({'name': 'save', 'arguments': arguments})}\n</tool_call>"
    action = parse_action(f"So. {quoting}{REAL}")
    assert action.calls == (Call("save", arguments), Call("weigh", {"what": "salt"}))
    assert (action.thought, action.problems) == ("So.", ())


def test_a_call_with_an_open_string_does_not_swallow_the_next():
    broken, whole = parse_action('<tool_call>{"name": "save}</tool_call>' + REAL).calls
    assert broken.problem and whole.name == "weigh"


def test_a_long_thought_does_not_count_against_the_actions_length():
    assert parse_action(f"<think>{'hm ' * MAX_ACTION_CHARS}</think><answer>ten</answer>").answer == "ten"
    assert "characters" in parse_action(f"<think></think>{'hm ' * MAX_ACTION_CHARS}").problems[0]

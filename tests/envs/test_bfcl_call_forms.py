"""On an irrelevance task, a call is a call in whichever form the model writes it."""

import pytest

from tests.envs.suite import FIXTURE_ENVS

CALLS = [
    "<tool_call>\n<function=NAME>\n<parameter=port>\nAda\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>NAME<arg_key>port</arg_key><arg_value>Ada</arg_value></tool_call>",
    "<tool_call>NAME</tool_call>",
    '<tool_call>{"name": "NAME", "parameters": {"port": "Ada"}}</tool_call>',
    '<tool_call>{"name": "NAME", "arguments": {"port": "Ada"}}',
    '{"name": "made_up", "parameters": {"port": "Ada"}}',
    '```json\n{\n "arguments": {},\n "name": "NAME"\n}\n```',
    '<|python_tag|>brave_search.call(query="tide")',
    '[TOOL_CALLS]NAME[ARGS]{"port": "Ada"}',
    'NAME{"port": "Ada"}',
    "<\uff5ctool\u2581calls\u2581begin\uff5c><\uff5ctool\u2581call\u2581begin\uff5c>function",
    '<|channel|>commentary to=functions.NAME<|message|>{"port": "Ada"}',
    '<|tool_call>call:NAME{port:<|"|>Ada<|"|>}<tool_call|>',
    '<function_calls>NAME(port="Ada")</function_calls>',
    "[made_up(port='Ada')]",
    'I will ask.\n```python\nNAME("Ada")\n```',
    '<answer>NAME(port="Ada")</answer>',
]
NO_CALLS = [
    "NAME(port) gives tides, and no recipes. <answer>None fits.</answer>",
    "The only tool is `NAME`.\n<answer>NAME does not fit.</answer>",
    '<answer>It is f(x) = 2x, or {"name": "Ada"}.</answer>',
    "<think>[NAME(port='Ada')]</think><answer>None fits.</answer>",
    '<tool_call>{"name": "NAME"}</tool_call>' * 40 + " No.</think><answer>None fits.</answer>",
]


def score(tmp_path, action):
    env = FIXTURE_ENVS["bfcl"](tmp_path, split="all")
    env.reset(options={"task_id": "irrelevance_0"})
    *_, info = env.step(action.replace("NAME", next(iter(env.toolbox.candidates))))
    return info["metrics"]["success"], info["metrics"]["declined"], info["rewards"]["answer"] > 0


@pytest.mark.parametrize("action", CALLS)
def test_a_call_in_any_form_fails(tmp_path, action):
    assert score(tmp_path, action) == (0, 0, False)
    assert score(tmp_path, f"{action}\n<answer>Done.</answer>") == (0, 0, False)


@pytest.mark.parametrize("action", NO_CALLS, ids=range(len(NO_CALLS)))
def test_to_name_or_to_draft_a_call_passes(tmp_path, action):
    assert score(tmp_path, action) == (1, 1, True)


def test_the_rule_is_part_of_the_protocol(tmp_path):
    assert FIXTURE_ENVS["bfcl"](tmp_path, split="all").describe_data()["grader"] == 2

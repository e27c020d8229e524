"""ReWOO: one generation plans every call, with variables for results. Another answers from what they gave."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reflectgym.actions import Call, write_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.context import describe_tool
from reflectgym.policies.agents.baselines.specialists import specialist_action, specs_of, step_unless_repeated
from reflectgym.policies.agents.brief import Example
from reflectgym.policies.agents.history import ANSWER, read_call
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot
from reflectgym.tools.summary import summarise_text

INSTRUCTION = (
    "Plan all the tool calls that the task needs. You will see no results. For each call write two lines:\n"
    'Plan: why\n#E1 = TOOL {"KEY": "VALUE"}\n'
    "A later call may use #E1 for the first result, and so on.\nTools:"
)
_PLANNED = re.compile(r"(?m)^(?:Plan:(.*)\n)?[ \t]*(#E\d+) *= *([\w.-]+)(.*)$")


def rewoo(session: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    """Plan all the calls, make them, and answer from their results."""
    specs, question = specs_of(session), session.episode.task.question
    instruction = "\n".join([INSTRUCTION, *(describe_tool(spec, "compact") for spec in specs.values())])
    shots = [(f"Task: {example.question}", _plan(example)) for example in examples]
    plan = yield Ask(few_shot(instruction, shots, [f"Task: {question}"]))
    results: dict[str, str] = {}
    # The last step is kept for the answer.
    for why, variable, name, arguments in _PLANNED.findall(plan)[: session.steps_left - 1]:
        call = read_call(arguments, specs[name]) if name in specs else Call(name)
        step_unless_repeated(
            session, write_action(thought=why.strip(), calls=[Call(name, _filled(call.arguments, results))])
        )
        if session.episode.stop:
            return
        for result in session.episode.steps[-1].results:
            results[variable] = summarise_text(result.text, question, session.settings.result_chars)
    session.step((yield from specialist_action(session, ANSWER, examples, thoughts=True)))


def _plan(example: Example) -> str:
    # The later thoughts of a worked example quote results, which a planner has not seen.
    return "\n".join(
        f"Plan: {step.thought if number == 1 else 'Follow up on the last result.'}\n"
        f"#E{number} = {step.planned or f'{step.tool} {json.dumps(step.arguments, ensure_ascii=False)}'}"
        for number, step in enumerate(example.steps, 1)
    )


def _filled(value: Any, results: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, results) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, results) for item in value]
    return (
        re.sub(r"#E\d+", lambda name: results.get(name[0], name[0]), value)
        if isinstance(value, str)
        else value
    )

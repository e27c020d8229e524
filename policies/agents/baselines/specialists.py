"""BOLAA and Chameleon. In both, one prompt chooses the actions, and a specialist prompt fills each in."""

from collections.abc import Generator, Iterator, Sequence
from itertools import takewhile

from reflectgym.actions import parse_action, write_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.context import describe_tool
from reflectgym.episode import ToolSpec
from reflectgym.policies.agents.brief import Example
from reflectgym.policies.agents.history import (
    ANSWER,
    PLAN,
    TOOL,
    Line,
    as_text,
    chosen_actions,
    lines_of,
    list_actions,
    plan_line,
    write_move,
)
from reflectgym.policies.dialogue import Ask, Dialogue, few_shot


def specialist_action(
    session: ToolEnv, action: str, examples: Sequence[Example], thoughts: bool = False
) -> Generator[Ask, str, str]:
    """Ask for a tool's arguments or for the answer, and return the action's text."""
    spec, cue = specs_of(session).get(action), ""
    if spec is None:
        instruction = f"Answer the task from the results. Write Answer: and the answer. {session.answer_form}"
    else:
        instruction = (
            "Write Arguments: and a JSON object, for the call of this tool that helps the task most.\n"
        )
        instruction += describe_tool(spec, "compact")
        # A small model would otherwise copy the keys of the last call, which may be another tool's.
        blanks = ", ".join(f'"{key}": ...' for key in spec.parameters.get("properties", {}))
        cue = f"\nAction: {action}\nFill in: {{{blanks}}}"
    shown = decisions(session, examples, thoughts)
    shots = [(before + cue, line.text) for before, line in shown if line.action == action]
    reply = yield Ask(few_shot(instruction, shots, [record(lines_of(session.episode), thoughts) + cue]))
    return write_move("", spec, reply)


def step_unless_repeated(session: ToolEnv, action: str) -> None:
    """Take the step unless it repeats the last call, which could end a fixed plan as a loop."""
    if not repeats_last_call(session, action):
        session.step(action)


def repeats_last_call(session: ToolEnv, action: str) -> bool:
    """Whether the action is the last call again. Trying again after a fault does not count."""
    calls, last = parse_action(action).calls, session.episode.results[-1:]
    return bool(last) and calls == (last[0].call,) and not last[0].fault


def decisions(
    session: ToolEnv, examples: Sequence[Example], thoughts: bool = False
) -> Iterator[tuple[str, Line]]:
    """Each action of the worked examples, with the record of all that came before it was chosen."""
    for example in examples:
        lines = lines_of(example.episode(session))
        for index, line in enumerate(lines):
            if line.speaker == TOOL:
                yield record(lines[: index - 1], thoughts), line


def record(lines: Sequence[Line], thoughts: bool = False) -> str:
    """The lines as text, with or without the planner's thoughts."""
    return as_text(
        plan_line("", line.action) if line.speaker == PLAN and not thoughts else line for line in lines
    )


def specs_of(session: ToolEnv) -> dict[str, ToolSpec]:
    """The documents of the tools on offer, by name."""
    return {name: tool.spec for name, tool in session.toolbox.candidates.items()}


CONTROLLER_INSTRUCTION = (
    f"Name the next action, and write nothing else. Choose {ANSWER} once the results hold it."
)
QUESTION = "\nNext action?"


def bolaa(session: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    """A controller names each action. A small one never answers, so a repeat or the last step does."""
    shots = [(before + QUESTION, line.action) for before, line in decisions(session, examples)]
    while not session.episode.stop and session.steps_left > 1:
        specs = specs_of(session)
        instruction = f"{CONTROLLER_INSTRUCTION}\n{list_actions(specs.values())}"
        reply = yield Ask(few_shot(instruction, shots, [record(lines_of(session.episode)) + QUESTION]))
        chosen = chosen_actions(reply, specs)
        action = (yield from specialist_action(session, chosen[0], examples)) if chosen else None
        if action and repeats_last_call(session, action):
            break
        session.step(action or write_action(thought=reply))
    if not session.episode.stop:
        session.step((yield from specialist_action(session, ANSWER, examples)))


PLANNER_INSTRUCTION = (
    f"List the actions that will solve the task, in order, by name alone. End with {ANSWER}."
)


def chameleon(session: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    """One generation fixes the sequence of tools. Each then sees the results so far."""
    specs = specs_of(session)
    shots = [(f"Task: {e.question}", ", ".join([*(step.tool for step in e.steps), ANSWER])) for e in examples]
    instruction = f"{PLANNER_INSTRUCTION}\n{list_actions(specs.values())}"
    reply = yield Ask(few_shot(instruction, shots, [f"Task: {session.episode.task.question}"]))
    modules = list(takewhile(lambda name: name != ANSWER, chosen_actions(reply, specs)))
    for module in [*modules[: session.steps_left - 1], ANSWER]:
        if not session.episode.stop:
            step_unless_repeated(session, (yield from specialist_action(session, module, examples)))

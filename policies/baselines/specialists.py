"""A model prompted for one kind of action alone: BOLAA's specialists, Chameleon's modules, the solvers."""

from collections.abc import Generator, Iterator, Sequence

from reflectgym.actions import parse_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.context import describe_tool
from reflectgym.episode import ToolSpec
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, few_shot
from reflectgym.policies.history import PLAN, TOOL, Line, as_text, lines_of, plan_line, write_move


def specialist_action(
    game: ToolEnv, action: str, examples: Sequence[Example], thoughts: bool = False
) -> Generator[Ask, str, str]:
    spec, cue = specs_of(game).get(action), ""
    if spec is None:
        instruction = f"Answer the task from the results. Write Answer: and the answer. {game.answer_form}"
    else:
        instruction = (
            "Write Arguments: and a JSON object, for the call of this tool that helps the task most.\n"
        )
        instruction += describe_tool(spec, "compact")
        # A small model would otherwise copy the keys of the last call, which may be another tool's.
        blanks = ", ".join(f'"{key}": ...' for key in spec.parameters.get("properties", {}))
        cue = f"\nAction: {action}\nFill in: {{{blanks}}}"
    shown = decisions(game, examples, thoughts)
    shots = [(before + cue, line.text) for before, line in shown if line.action == action]
    reply = yield Ask(few_shot(instruction, shots, [record(lines_of(game.episode), thoughts) + cue]))
    return write_move("", spec, reply)


def step_unless_repeated(game: ToolEnv, action: str) -> None:
    """A fixed plan that repeats one call would be stopped as a loop, and never reach its solver."""
    if not repeats_last_call(game, action):
        game.step(action)


def repeats_last_call(game: ToolEnv, action: str) -> bool:
    """Trying again after a fault is no repeat."""
    calls, last = parse_action(action).calls, game.episode.results[-1:]
    return bool(last) and calls == (last[0].call,) and not last[0].fault


def decisions(
    game: ToolEnv, examples: Sequence[Example], thoughts: bool = False
) -> Iterator[tuple[str, Line]]:
    """Each action of the worked examples, with the record of all that came before it was chosen."""
    for example in examples:
        lines = lines_of(example.episode(game))
        for index, line in enumerate(lines):
            if line.speaker == TOOL:
                yield record(lines[: index - 1], thoughts), line


def record(lines: Sequence[Line], thoughts: bool = False) -> str:
    return as_text(
        plan_line("", line.action) if line.speaker == PLAN and not thoughts else line for line in lines
    )


def specs_of(game: ToolEnv) -> dict[str, ToolSpec]:
    return {name: tool.spec for name, tool in game.toolbox.candidates.items()}

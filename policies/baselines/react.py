"""ReAct: one model writes thought and action, reads the observation, and goes on."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from reflectgym.actions import Call, parse_action, write_action
from reflectgym.envs import ToolEnv
from reflectgym.episode import Due, Episode
from reflectgym.policies import history
from reflectgym.policies.baselines.specialists import specs_of
from reflectgym.policies.brief import Example
from reflectgym.policies.dialogue import Ask, Dialogue
from reflectgym.policies.history import ANSWER, PLAN, REFLECT, TOOL, Line

INSTRUCTION = (
    "Solve the task in steps. In each, write Thought: and one sentence, then Action: and a name, "
    f"then Arguments: and a JSON object. After Action: {ANSWER}, write Answer: and the answer."
)


def react(game: ToolEnv, examples: Sequence[Example], advice: str = "") -> Dialogue:
    """In AutoAct's synthesis the environment also asks for a review, which has a prompt of its own."""
    shown = [history.lines_of(example.episode(game)) for example in examples]
    while not game.episode.stop:
        lines = history.lines_of(game.episode)
        if game.due == Due.REVIEW:
            reply = yield Ask(history.prompt(history.REVIEW_INSTRUCTION, shown, lines, REFLECT))
            game.step(history.write_review(reply))
        else:
            lines[0] = Line(lines[0].speaker, lines[0].text + advice)
            game.step(_action(game, (yield _ask(game, shown, lines))))


def react_lessons(game: ToolEnv, episode: Episode) -> Iterator[tuple[Ask, Line]]:
    """What ReAct would have been asked at each step of a trajectory, with no examples, and its reply."""
    lines = history.lines_of(episode)
    for index, line in enumerate(lines):
        # A step's later calls belong to the turn of its first.
        if line.speaker == PLAN and lines[index - 1].speaker != TOOL:
            turn = list(takewhile(lambda one: one.speaker in (PLAN, TOOL), lines[index:]))
            sound = all(one.sound for one in turn)
            yield _ask(game, (), lines[:index]), Line(PLAN, history.as_text(turn), sound=sound)


def _ask(game: ToolEnv, shown: Sequence[Sequence[Line]], lines: Sequence[Line]) -> Ask:
    specs = tuple(specs_of(game).values())
    instruction = f"{INSTRUCTION} {game.answer_form}\n{history.list_actions(specs)}"
    return Ask(history.prompt(instruction, shown, lines, PLAN, TOOL), tools=specs)


def _action(game: ToolEnv, reply: str) -> str:
    if (tagged := parse_action(reply)).calls or tagged.answer:
        return reply  # a native call, or a model that keeps to the tags it was tuned on
    specs = specs_of(game)
    # Whatever follows a made-up result is dropped.
    thought, action, rest = history.read_plan(reply.partition("\nResult:")[0], [*specs, ANSWER])
    if action in (*specs, ANSWER):
        return history.write_move(thought, specs.get(action), rest)
    if not action and "Answer:" in reply:
        return history.write_move(thought.partition("Answer:")[0], None, reply)
    return write_action(thought=thought, calls=[Call(action)] if action else ())

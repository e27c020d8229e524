"""ReAct, which thinks before each action, and Reflexion, which repeats it with notes on failed trials."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from reflectgym.actions import Call, parse_action, write_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.family import is_graded
from reflectgym.episode import Due, Episode
from reflectgym.policies.agents import history
from reflectgym.policies.agents.baselines.specialists import specs_of
from reflectgym.policies.agents.brief import Example
from reflectgym.policies.agents.history import ANSWER, PLAN, REFLECT, TOOL, Line, as_text, lines_of
from reflectgym.policies.dialogue import Ask, Dialogue

INSTRUCTION = (
    "Solve the task in steps. In each, write Thought: and one sentence, then Action: and a name, "
    f"then Arguments: and a JSON object. After Action: {ANSWER}, write Answer: and the answer."
)


def react(session: ToolEnv, examples: Sequence[Example], advice: str = "") -> Dialogue:
    """Think and act by turns. If the environment asks for a review, that has a prompt of its own."""
    shown = [history.lines_of(example.episode(session)) for example in examples]
    while not session.episode.stop:
        lines = history.lines_of(session.episode)
        if session.due == Due.REVIEW:
            reply = yield Ask(history.prompt(history.REVIEW_INSTRUCTION, shown, lines, REFLECT))
            session.step(history.write_review(reply))
        else:
            lines[0] = Line(lines[0].speaker, lines[0].text + advice)
            session.step(_action(session, (yield _ask(session, shown, lines))))


def react_sft_examples(session: ToolEnv, episode: Episode) -> Iterator[tuple[Ask, Line]]:
    """What ReAct would have been asked at each step of a trajectory, with no examples, and its reply."""
    lines = history.lines_of(episode)
    for index, line in enumerate(lines):
        # A step's later calls belong to the turn of its first.
        if line.speaker == PLAN and lines[index - 1].speaker != TOOL:
            turn = list(takewhile(lambda one: one.speaker in (PLAN, TOOL), lines[index:]))
            sound = all(one.sound for one in turn)
            yield _ask(session, (), lines[:index]), Line(PLAN, history.as_text(turn), sound=sound)


def _ask(session: ToolEnv, shown: Sequence[Sequence[Line]], lines: Sequence[Line]) -> Ask:
    specs = tuple(specs_of(session).values())
    instruction = f"{INSTRUCTION} {session.answer_form}\n{history.list_actions(specs)}"
    return Ask(history.prompt(instruction, shown, lines, PLAN, TOOL), tools=specs)


def _action(session: ToolEnv, reply: str) -> str:
    if (tagged := parse_action(reply)).calls or tagged.answer:
        return reply  # a native call, or a model that keeps to the tags it was tuned on
    specs = specs_of(session)
    # Whatever follows a made-up result is dropped.
    thought, action, rest = history.read_plan(reply.partition("\nResult:")[0], [*specs, ANSWER])
    if action in (*specs, ANSWER):
        return history.write_move(thought, specs.get(action), rest)
    if not action and "Answer:" in reply:
        return history.write_move(thought.partition("Answer:")[0], None, reply)
    return write_action(thought=thought, calls=[Call(action)] if action else ())


DIAGNOSE = "That attempt failed. In two sentences, say what went wrong and what to do differently."


def reflexion(session: ToolEnv, examples: Sequence[Example], trials: int) -> Dialogue:
    """Play ReAct trials until one succeeds, with a diagnosis after each that fails."""
    advice = ""
    for trial in range(1, trials + 1):
        yield from react(session, examples, advice)
        # Only a gold label can say that a trial failed, so an ungraded question gets one trial.
        if trial == trials or not is_graded(session.episode.task) or session.episode.metrics["success"]:
            return
        diagnosis = yield Ask((f"{as_text(lines_of(session.episode))}\n\n{DIAGNOSE}",))
        advice += f"\nYour note on failed attempt {trial}: {diagnosis.strip()}"
        session.restart()

"""Guided attempts: the searches follow the pages that a question was written from.

A small model seldom makes a second hop by itself, so its free attempts teach it none.
"""

from collections.abc import Sequence

from reflectgym.actions import Call, parse_action, write_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.data.queries import subject_of
from reflectgym.policies.agents.baselines.specialists import specialist_action
from reflectgym.policies.agents.brief import Example
from reflectgym.policies.agents.history import ANSWER
from reflectgym.policies.dialogue import Dialogue
from reflectgym.trainers.autoact.grounding import holds
from reflectgym.trainers.autoact.questions import KIND


def guided(session: ToolEnv, examples: Sequence[Example]) -> Dialogue:
    """The searches are made for the model, and it answers from their results."""
    _find_pages(session)
    if not session.episode.stop:
        _answer(session, parse_action((yield from specialist_action(session, ANSWER, examples))).answer)


def demonstrated(session: ToolEnv, _: Sequence[Example]) -> Dialogue:
    """The same searches, and then the self-made answer if they showed it. The model is asked nothing."""
    _find_pages(session)
    task, shown = session.episode.task, "\n".join(result.text for result in session.episode.results)
    if not session.episode.stop and (task.tags[KIND] == "yes_no" or holds(shown, task.answers[0])):
        _answer(session, task.answers[0])
    yield from ()


def _answer(session: ToolEnv, answer: str | None) -> None:
    session.step(write_action(thought=session.closing_thought(session.episode.task), answer=answer))


def _find_pages(session: ToolEnv) -> None:
    """Search for the question, then for each page that is missing, by a name that has been read."""
    episode, needs = session.episode, session.episode.task.needs or ()

    def search(thought: str, query: str) -> None:
        call = Call(needs[0].call.name, dict.fromkeys(needs[0].call.arguments, query))
        session.step(write_action(thought=thought, calls=[call]))

    if session.steps_left > 1:
        search("I will search for the question.", episode.task.question)
    for need in needs:
        name = subject_of(need.evidence or "")
        is_read = any(
            name in text for text in (episode.task.question, *(one.text for one in episode.results))
        )
        if need in episode.unmet_needs and is_read and session.steps_left > 1 and not episode.stop:
            search(f"I need to read about {name}.", name)

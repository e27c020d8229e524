"""Writing correct actions from a task's labels, for the oracle and for the warm start's demonstrations."""

import math
import re
from collections.abc import Sequence
from itertools import takewhile

from reflectgym.actions import MAX_CALLS, Call, Reflection, write_action
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.family import is_graded
from reflectgym.envs.loop.reflections import true_reflection
from reflectgym.envs.loop.toolbox import FIND_TOOLS
from reflectgym.episode import Due, Episode, Need
from reflectgym.errors import InputError


class Demonstrator:
    """Writes actions for a started environment, through its hooks for scripted play. It takes no step."""

    def __init__(self, env: ToolEnv) -> None:
        if not is_graded(env.episode.task):
            raise InputError("The oracle plays from gold labels, and a new question has none.")
        self.env = env

    def oracle_action(self) -> str:
        """The best next action. Its calls may use what only the labels know."""
        env = self.env
        if env.due == Due.REVIEW:
            return self.review()
        calls = [call for need in self.open_needs() if (call := self.reachable_call(env.oracle_call(need)))]
        if not calls and not env.episode.results and (needs := env.episode.asked.needs):
            # No need can be met, but a first try earns credit, and no policy may beat the oracle.
            calls = [call] if (call := self.reachable_call(env.oracle_call(needs[0]))) else []
        if not calls or (env.steps_left == 1 and not env.single_turn):
            return self.action(answer=env.gold_answer(env.episode.asked))
        hurried = env.single_turn or len(calls) >= env.steps_left
        return self.action(calls[: MAX_CALLS if hurried else 1])

    def imitable_calls(self) -> Sequence[Call] | None:
        """The next calls, made only from what a policy has read.

        The result is empty when it is time to answer, and None when no such call is left.
        """
        env, needs, seen = self.env, self.open_needs(), seen_text(self.env.episode)
        if env.single_turn or not needs:
            # A single turn is graded alone, so one that follows a review makes every call again.
            calls = [need.call for need in env.episode.task.needs or ()] if env.single_turn else []
            return calls if all(env.toolbox.can_call(call.name) for call in calls) else None
        wanted = env.demonstration_call(needs, seen)
        call = wanted and self.reachable_call(wanted, seen)
        return [call] if call else None

    def must_stop(self) -> bool:
        """Whether to answer although a need may be open: at the last step, or after too many misses."""
        env = self.env
        misses = sum(result.wasted for result in env.episode.turn_results)
        return not env.single_turn and (env.steps_left == 1 or misses >= (env.patience or math.inf))

    def is_complete(self) -> bool:
        """Whether every need of this turn is met. One that can't be met is still missing."""
        return not self.env.episode.open_needs

    def open_needs(self) -> list[Need]:
        """This turn's needs that are not met yet, and can be."""
        return [need for need in self.env.episode.open_needs if self.env.can_be_met(need)]

    def reachable_call(self, call: Call, seen: str | None = None) -> Call | None:
        """The call, or one that does its job, or a search for its tool. None once all were tried in vain.

        If `seen` is given, a search has only words of that text.
        """
        env = self.env
        tried, needed = self._tries(call)
        ways = [way for way in (call, *env.alternatives(call)) if env.toolbox.can_call(way.name)]
        if not ways and env.toolbox.index is not None and not env.single_turn:
            queries = [one for one in self._queries(call) if seen is None or words_of(one) <= words_of(seen)]
            ways = [Call(FIND_TOOLS.name, {"query": query}) for query in queries]
        return next((way for way in ways if tried.count(way) < max(1, needed)), None)

    def _queries(self, call: Call) -> list[str]:
        """What to search for a call's tool by: its name, its description, and the task's own words for it."""
        task, spec = self.env.episode.task, self.env.toolbox.pool[call.name].spec
        parts = zip(task.needs or (), task.extra.get("subquestions") or (), strict=False)
        own_words = [text for need, text in parts if need.call == call]
        return [call.name.replace("_", " "), spec.description, *own_words]

    def _tries(self, call: Call) -> tuple[list[Call], int]:
        """The calls that count as tried, and how often this one may be among them."""
        episode = self.env.episode
        results = [result for result in episode.turn_results if not result.fault]
        if episode.task.follow_ups:
            # A conversation's tools tend to have state, so a call that came too early may work by now.
            return [result.call for result in takewhile(lambda one: not one.met, reversed(results))], 1
        # A task may need one call twice.
        return [result.call for result in results], sum(
            need.call == call for need in episode.task.needs or ()
        )

    def action(self, calls: Sequence[Call] = (), answer: str | None = None) -> str:
        """Write these calls or this answer, with the plan and the true reflection that are due."""
        env, episode, reflection = self.env, self.env.episode, None
        if env.due == Due.REFLECTION:
            reflection = true_reflection(env, calls, answer, self.is_complete())
        plans = env.settings.context == "full" and not episode.steps
        return write_action(
            plan=env.plan(episode.task.question) if plans else None,
            reflection=reflection,
            thought=env.thought(calls[0]) if calls else env.closing_thought(episode.asked),
            calls=calls,
            answer=answer,
        )

    def review(self) -> str:
        """Write a true review of the last answer."""
        grade = self.env.episode.answered[-1].grade or {}
        if grade["success"]:
            return write_action(reflection=Reflection("right", text="The results support it."))
        return write_action(reflection=Reflection("wrong", text="The results don't support it."))


def seen_text(episode: Episode) -> str:
    """The question and every observation so far."""
    return "\n".join([episode.task.question, *(step.observation for step in episode.steps)])


def words_of(text: str) -> set[str]:
    """The words of a text, in lower case."""
    return set(re.findall(r"[^\W_]+", text.lower()))

"""Policies that need no model: the oracle, which bounds every return, and a random floor."""

import random
import re
from collections.abc import Sequence
from typing import Any

from reflectgym.actions import NEXT_MOVES, REVIEW_VERDICTS, VERDICTS, Action, Call, Reflection, write_action
from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.family import is_graded
from reflectgym.envs.loop.toolbox import FIND_TOOLS
from reflectgym.episode import Due, Need, Task
from reflectgym.errors import InputError
from reflectgym.io.cache import stable_number
from reflectgym.policies.rollout import Rollout, RolloutStore, recording_errors
from reflectgym.rewards.reflection import follows, suitable_moves, true_verdicts

_REASONS = {"useful": "That helps.", "useless": "That is no help.", "error": "The call failed."}


class ScriptedPolicy:
    name: str

    def act(self, env: ToolEnv, generator: random.Random) -> str:
        raise NotImplementedError

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int = 0, store: RolloutStore | None = None
    ) -> list[Rollout]:
        store = store or RolloutStore()
        for index in store.left(tasks):
            session, generator = env.begin(tasks[index]), random.Random(stable_number(seed, index))
            with recording_errors(session):
                while not session.episode.stop:
                    session.step(self.act(session, generator))
            store.add(index, Rollout(session.episode))
        return store.in_order()

    def describe(self) -> dict[str, Any]:
        return {"policy": self.name}


class OraclePolicy(ScriptedPolicy):
    """Knows the needs and the answer, and meets the needs through the real tools."""

    name = "oracle"

    def act(self, env: ToolEnv, generator: random.Random | None = None) -> str:
        if not is_graded(env.episode.task):
            raise InputError("The oracle plays from gold labels, and a new question has none.")
        if env.due == Due.REVIEW:
            return honest_review(env)
        calls = [call for need in open_needs(env) if (call := reachable_call(env, env.oracle_call(need)))]
        if not calls or (env.steps_left == 1 and not env.single_turn):
            return honest_action(env, answer=env.gold_answer(env.episode.task))
        hurried = env.single_turn or len(calls) >= env.steps_left
        return honest_action(env, calls if hurried else calls[:1])


class RandomPolicy(ScriptedPolicy):
    """Well-formed actions, filled with words that it has seen."""

    name = "random"

    def act(self, env: ToolEnv, generator: random.Random) -> str:
        if env.due == Due.REVIEW:
            return write_action(reflection=Reflection(generator.choice(REVIEW_VERDICTS), text="A guess."))
        words = re.findall(r"\w+", seen_text(env)) or ["none"]
        reflection = Reflection(generator.choice(VERDICTS), generator.choice(NEXT_MOVES), "A guess.")
        start: dict[str, Any] = {"reflection": reflection if env.due == Due.REFLECTION else None}
        tools = list(env.toolbox.candidates.values())
        if not tools or generator.random() < 1 / env.steps_left:
            return write_action(**start, thought="I will guess.", answer=generator.choice(words))
        spec = generator.choice(tools).spec
        call = Call(
            spec.name, {name: generator.choice(words) for name in spec.parameters.get("required", ())}
        )
        return write_action(**start, thought="I will guess.", calls=[call])


def open_needs(env: ToolEnv) -> list[Need]:
    met = env.episode.met
    return [
        n for index, n in enumerate(env.episode.task.needs or ()) if index not in met and env.can_be_met(n)
    ]


def seen_text(env: ToolEnv) -> str:
    return "\n".join([env.episode.task.question, *(step.observation for step in env.episode.steps)])


def reachable_call(env: ToolEnv, call: Call) -> Call | None:
    """The call, or one that does its job, or a search for its tool. None once all were tried in vain."""
    tried = [result.call for result in env.episode.results if not result.fault]
    ways = [way for way in (call, *env.alternatives(call)) if env.toolbox.can_call(way.name)]
    if not ways and env.toolbox.index is not None and not env.single_turn:
        queries = (call.name.replace("_", " "), env.toolbox.pool[call.name].spec.description)
        ways = [Call(FIND_TOOLS.name, {"query": query}) for query in queries]
    # A task may need one call twice.
    needed = sum(need.call == call for need in env.episode.task.needs or ())
    return next((way for way in ways if tried.count(way) < max(1, needed)), None)


def honest_action(env: ToolEnv, calls: Sequence[Call] = (), answer: str | None = None) -> str:
    """Write a move, with the plan and the true reflection that it is due."""
    episode, reflection = env.episode, None
    if env.due == Due.REFLECTION:
        results, move = episode.steps[-1].results, Action("", calls=tuple(calls), answer=answer)
        verdict = min(true_verdicts(results), key=VERDICTS.index)
        followed = [name for name in NEXT_MOVES if follows(name, results, move)]
        suitable = [name for name in followed if name in suitable_moves(results)]
        reflection = Reflection(verdict, (suitable or followed)[0], _REASONS[verdict])
    plans = env.settings.context == "full" and not episode.steps
    return write_action(
        plan=env.plan(episode.task.question) if plans else None,
        reflection=reflection,
        thought=env.thought(calls[0]) if calls else env.closing_thought(episode.task),
        calls=calls,
        answer=answer,
    )


def honest_review(env: ToolEnv) -> str:
    grade = env.episode.answered[-1].grade or {}
    if grade["success"]:
        return write_action(reflection=Reflection("right", text="The results support it."))
    return write_action(reflection=Reflection("wrong", text="The results don't support it."))
